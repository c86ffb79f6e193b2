site_name: avalanche-sparsegpm
site_description: Gradient projection and sparsity for continual learning
theme:
  font: false
  features: [navigation.sections, content.code.copy]
validation:
  omitted_files: warn
  anchors: warn
  unrecognized_links: warn
extra_css: [tables.css]
markdown_extensions: [pymdownx.superfences]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            heading_level: 3
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            show_bases: false
            merge_init_into_class: true
            separate_signature: true
            members: false
            docstring_section_style: list
            docstring_options: {warn_missing_types: false}
nav:
  - Home: index.md
  - mathematics.md
  - Protect a model:
      - retention.md
      - using.md
      - pretrained.md
      - loops.md
      - rules.md
      - sparsity.md
      - saving.md
      - tensorboard.md
      - support.md
  - Compare methods:
      - studies.md
      - tuning.md
      - own-methods.md
      - running.md
      - benchmarks.md
  - Evidence:
      - results.md
      - speed.md
  - Reference:
      - api.md
      - code.md
