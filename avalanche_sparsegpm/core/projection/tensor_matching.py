"""Matches the tensors of a memory to those of a model in which PEFT has renamed or copied them."""

from collections.abc import Iterator, Mapping

import torch
from torch import Tensor, nn

from ..tracing.model_inspection import get_named_modules, get_named_tensors, list_unwrapped_names, unwrap_model
from .coverage import Coverage
from .lora import is_peft_module, iterate_base_modules, list_peft_wrappers


def find_new_names(coverage: Coverage, model: nn.Module) -> dict[str, str]:
    """Maps names in `coverage` to those in `model`. PEFT renames a module when it wraps it, and again when it merges.

    Raises:
        ValueError: Wrapping has changed the sequence of layers.
    """
    tensors = get_named_tensors(model)
    missing_names = coverage.shapes.keys() - tensors.keys()
    if not missing_names:
        return {}
    modules = get_named_modules(model)
    name_by_id = {id(value): name for name, value in [*tensors.items(), *modules.items()]}
    current_names: dict[str, str] = {}
    for prefix, module in iterate_base_modules(unwrap_model(model)):
        if not is_peft_module(module):
            members = [("", module), *module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]
            for name, member in members:
                if id(member) in name_by_id:  # an original module precedes its copies
                    current_names.setdefault(f"{prefix}.{name}".strip("."), name_by_id[id(member)])
    new_names = {}
    for name in [*sorted(missing_names), *(coverage.statistics.keys() - modules.keys())]:
        if matches := [current_names[key] for key in list_unwrapped_names(name) if key in current_names]:
            new_names[name] = matches[0]
    if new_names:
        _reject_layer_replication(model)
    return new_names


def _reject_layer_replication(model: nn.Module) -> None:
    configs = [config for module in model.modules() for config in (vars(module).get("peft_config") or {}).values()]
    if any(getattr(config, "layer_replication", None) for config in configs):
        raise ValueError(
            "LoraConfig(layer_replication=...) has changed the sequence of layers, so the memory does not describe "
            "their inputs. Wrap the model first, and then call update on a new memory."
        )


def iterate_copy_groups(model: nn.Module) -> Iterator[list[dict[str, str]]]:
    """For each module in `modules_to_save`, yields the tensor names of the original and then of each copy.

    Each entry maps a tensor's name relative to the module to its name in `model`.
    """
    wrappers = [wrapper for wrapper in list_peft_wrappers(model) if "modules_to_save" in dict(wrapper.named_children())]
    names = {id(tensor): name for name, tensor in get_named_tensors(model).items()} if wrappers else {}
    for wrapper in wrappers:
        yield [
            {key: names[id(tensor)] for key, tensor in get_named_tensors(module, include_aliases=True).items()}
            for module in (wrapper.original_module, *wrapper.modules_to_save.values())
        ]


def extend_to_copies(coverage: Coverage, model: nn.Module) -> tuple[Coverage, dict[str, str]]:
    """Protects each copy of a protected tensor like its source, since the forward pass uses it in its place.

    Returns:
        The new coverage, and the source of each copy that it has gained.
    """
    sources: dict[str, str] = {}
    aliases, tensors = get_named_tensors(model, include_aliases=True), get_named_tensors(model)
    tied_ids = {id(tensor) for name, tensor in aliases.items() if name not in tensors}
    for original, *copies in iterate_copy_groups(model):
        protected_copies = [names for names in copies if coverage.shapes.keys() & set(names.values())]
        if not coverage.shapes.keys() & set(original.values()):
            # The original is protected too if a protected copy equals it. Otherwise each adapter has its own head.
            if not any(_are_equal(original, names, tensors) for names in protected_copies):
                continue
            coverage = coverage.replace_frozen_tensors({name: tensors[name] for name in original.values()}, set())
        source = [original, *protected_copies][-1]
        for names in (names for names in copies if names not in protected_copies):
            new_names = {source[key]: name for key, name in names.items() if source.get(key) in coverage.shapes}
            coverage = coverage.copy_tensors(new_names)
            sources |= {name: source_name for source_name, name in new_names.items()}
        for name in coverage.layers.keys() & set(original.values()):
            if copies and id(tensors[name]) not in tied_ids:  # the state now belongs to the copies
                coverage = coverage.freeze_layer(name)
    for name in coverage.layers.keys() & coverage.embedding_rows.keys():
        if name in tensors and id(tensors[name]) not in tied_ids:  # the user has untied a head from this embedding
            for copy_name in tensors.keys() - coverage.shapes.keys():
                if torch.equal(tensors[copy_name], tensors[name].to(tensors[copy_name].device)):
                    coverage, sources[copy_name] = coverage.copy_tensors({name: copy_name}), name
    return _remove_unused_lookups(coverage, sources, aliases, model), sources


def _are_equal(first: Mapping[str, str], second: Mapping[str, str], tensors: Mapping[str, Tensor]) -> bool:
    return first.keys() == second.keys() and all(
        torch.equal(tensors[name].to(tensors[second[key]]), tensors[second[key]]) for key, name in first.items()
    )


def _remove_unused_lookups(
    coverage: Coverage, copies: Mapping[str, str], aliases: Mapping[str, Tensor], model: nn.Module
) -> Coverage:
    """A tied weight is both a table and a layer. A copy that only a `Linear` holds has no rows to keep fixed."""
    modules = get_named_modules(model)
    for name in copies.keys() & coverage.embedding_rows.keys() & coverage.layers.keys():
        owners = [modules.get(key.rpartition(".")[0]) for key, tensor in aliases.items() if tensor is aliases[name]]
        if all(isinstance(owner, nn.Linear) for owner in owners):
            coverage = coverage.remove_lookups(name)
    return coverage
