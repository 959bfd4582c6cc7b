"""Parses units of length and energy, in the ways that files and people spell them."""

import re

PIXELS = "px"
METRES = {"m": 1.0, "cm": 1e-2, "mm": 1e-3, "um": 1e-6, "nm": 1e-9, "angstrom": 1e-10, "pm": 1e-12}
KEV = {"j": 1 / 1.602176634e-16, "ev": 1e-3, "kev": 1.0}
# Planck's constant times the speed of light.
HC_KEV_M = 6.62607015e-34 * 299_792_458 * KEV["j"]

_PREFIXES = {"": "m", "centi": "cm", "milli": "mm", "micro": "um", "nano": "nm", "pico": "pm"}
_SPELLINGS = {f"{prefix}met{end}": u for prefix, u in _PREFIXES.items() for end in ("er", "re")} | {
    "μm": "um",
    "micron": "um",
    "å": "angstrom",
    "a": "angstrom",
    "angstrom": "angstrom",
    "ångström": "angstrom",
    "pix": PIXELS,
    "pixel": PIXELS,
    "joule": "j",
    "electronvolt": "ev",
}
_AFTER_NAME = re.compile(r"(.*?\S)\s*(?:[(\[]([^()\[\]]*)[)\]]|(?:[_/ ]|\sin\s)\s*([^\s_/]+))")
# That pattern takes superlinear time, so longer titles are not parsed.
MAX_TITLE_CHARS = 200


def parse_unit(text: str) -> str:
    """Return a unit's short name, such as "um" for "microns". An unknown unit is unchanged."""
    name = text.strip().casefold()
    if name in METRES or name in KEV or name == PIXELS:
        return name
    singular = name.removesuffix("s") if len(name) > 3 else name
    return _SPELLINGS.get(singular, text.strip())


def name_and_unit(title: str) -> tuple[str, str | None]:
    """Split a column title such as `x (µm)` or `x_um` into its name and its unit, if any."""
    if len(title) <= MAX_TITLE_CHARS and (found := _AFTER_NAME.fullmatch(title)):
        if found[2] is not None:
            return found[1], parse_unit(found[2]) or None
        # In `motor_a`, the "a" does not mean ångström.
        if (unit := parse_unit(found[3])) in (*METRES, PIXELS) and found[3].lower() != "a":
            return found[1], unit
    return title, None
