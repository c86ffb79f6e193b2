"""Escapes arbitrary text as LaTeX that compiles without extra packages or font settings."""

import re
from itertools import chain

from pylatexenc import latexencode

# pylatexenc's rules for other characters need packages, so those are printed as code points.
_SUPPORTED_CODE_POINTS = set(
    chain(
        range(0x149),  # Latin, in two parts
        range(0x14A, 0x180),
        range(0x391, 0x3CA),  # Greek
        range(0x2012, 0x2035),  # dashes, quotes and primes
        range(0x2070, 0x209D),  # superscripts and subscripts
        range(0x2190, 0x219A),  # arrows
        map(ord, "€ℓ™∆∇∈∑√∞≈≠≤≥⊥"),
    )
)
_NEEDS_T1 = re.compile(r"\\(k|dh|DH|th|TH|dj|DJ|ng|NG|guillemot\w+|quote\w+base|textquotedbl|textperthousand)\b")
# After \\ or a rule, the first three parse as a command option. The rest render incorrectly in the default fonts.
_RULE_OVERRIDES = {
    "[": "{[}",
    "]": "{]}",
    "*": "{*}",
    "|": r"\textbar{}",
    '"': r"\textquotedbl",
    "±": r"$\pm$",
    "−": "$-$",
}


def _build_conversion_rules() -> dict[int, str]:
    rules = {
        code: text for code, text in latexencode.get_builtin_uni2latex_dict().items() if code in _SUPPORTED_CODE_POINTS
    }
    rules |= {ord(character): text for character, text in _RULE_OVERRIDES.items()}
    in_t1 = r"{{\fontencoding{{T1}}\selectfont{}}}"
    return {code: in_t1.format(text) if _NEEDS_T1.search(text) else text for code, text in rules.items()}


_ENCODER = latexencode.UnicodeToLatexEncoder(
    conversion_rules=[latexencode.UnicodeToLatexConversionRule(latexencode.RULE_DICT, _build_conversion_rules())],
    unknown_char_policy="unihex",
    unknown_char_warning=False,
)


def escape_latex(text: str) -> str:
    return _ENCODER.unicode_to_latex(text)
