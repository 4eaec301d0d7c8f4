"""The rules of Go, as the options that KataGo's networks are trained on."""

import re
from dataclasses import dataclass, replace
from typing import Literal, get_args, get_origin, get_type_hints

from clpool.errors import RequestError


@dataclass(frozen=True, slots=True, kw_only=True)
class Rules:
    """The rules of a game of Go. The defaults are Tromp-Taylor rules."""

    ko: Literal["simple", "positional", "situational"] = "positional"
    scoring: Literal["area", "territory"] = "area"
    tax: Literal["none", "seki", "all"] = "none"
    """Which eyes score nothing: none, those in a seki, or also two points for every group."""
    suicide: bool = True
    """Whether a move may capture its own chain of two or more stones."""
    button: bool = False
    """Whether the first player to pass gains half a point."""
    handicap_bonus: Literal["0", "N-1", "N"] = "0"
    """The points that White gets for N handicap stones."""
    friendly_pass: bool = False
    """Whether players may pass before they have captured the dead stones."""
    encore: bool = False
    """Whether territory scoring goes on after two passes with KataGo's two cleanup phases, as in its self-play."""

    def __post_init__(self) -> None:
        for name, kind in get_type_hints(Rules).items():
            choices = get_args(kind) if get_origin(kind) else (False, True)
            if getattr(self, name) not in choices:
                raise RequestError(f"expected the rule {name} to be one of {choices}, got {getattr(self, name)!r}")


_JAPANESE = Rules(ko="simple", scoring="territory", tax="seki", suicide=False)
_CHINESE = Rules(ko="simple", suicide=False, handicap_bonus="N", friendly_pass=True)
_AGA = replace(_CHINESE, ko="situational", handicap_bonus="N-1")
# The first name of each is the documented one. Programs and servers write the others.
_NAMES = {
    Rules(): "tromp-taylor tt",
    _JAPANESE: "japanese korean japan korea jp jpn ko kr 日本 日韩 韩国 한국",
    _CHINESE: "chinese china cn 中国 中國",
    replace(_CHINESE, ko="positional"): "chinese-kgs chinese-ogs",
    _AGA: "aga bga french",
    replace(_AGA, button=True): "aga-button",
    Rules(ko="situational", friendly_pass=True): "new-zealand nz",
    Rules(friendly_pass=True): "ing goe ing-goe",
    replace(_CHINESE, tax="all", handicap_bonus="0"): "stone-scoring ancient-area",
    replace(_JAPANESE, tax="all"): "ancient-territory",
}
_NAMED = {name.replace("-", ""): rules for rules, names in _NAMES.items() for name in names.split()}
# How KataGo writes rules that have no name, such as "koSIMPLEscoreAREAtaxNONEsui0whbN".
_SPELLED_OUT = re.compile(
    r"ko(?P<ko>\w+?)score(?P<scoring>area|territory)(?:tax(?P<tax>none|seki|all))?sui(?P<suicide>[01])"
    r"(?:button(?P<button>[01]))?(?:whb(?P<handicap_bonus>n-1|n|0))?(?:fpok(?P<friendly_pass>[01]))?"
)


def rules_named(name: str) -> Rules:
    """Letter case, spaces and hyphens do not matter, nor does a remark as in "Japanese 1989" or "AGA rules"."""
    text = name.strip().lower()
    if match := _SPELLED_OUT.fullmatch(text):
        options = {key: value for key, value in match.groupdict().items() if value}
        flags = {key: options.get(key) == "1" for key in ("suicide", "button", "friendly_pass")}
        return Rules(**options | flags | {"handicap_bonus": options.get("handicap_bonus", "0").upper()})  # type: ignore[arg-type]
    if rules := _NAMED.get(re.sub(r"[,(].*|rules?|规则|規則|ルール|[\W\d_]", "", text)):
        return rules
    known = ", ".join(names.split()[0] for names in _NAMES.values())
    raise RequestError(f"unknown rules {name!r}; expected one of {known}")


def name_of(rules: Rules) -> str:
    """A name that `rules_named` takes. Rules that have none are spelled out as KataGo does it."""
    if rules in _NAMES:
        return _NAMES[rules].split()[0]
    return (
        f"ko{rules.ko.upper()}score{rules.scoring.upper()}tax{rules.tax.upper()}sui{rules.suicide:d}"
        f"button{rules.button:d}whb{rules.handicap_bonus}fpok{rules.friendly_pass:d}"
    )


def usual_komi(rules: Rules) -> float:
    if rules.scoring == "territory":
        return 6.5
    return 7.0 if rules.button or rules == _NAMED["nz"] else 7.5
