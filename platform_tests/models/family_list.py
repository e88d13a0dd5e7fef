"""Writes the list of families in docs/models.md from the table that the loader uses."""

import re
from pathlib import Path

from moe_hal._models.family import Key
from moe_hal._models.table import ROWS

PAGE = Path(__file__).parents[2] / "docs" / "models.md"
_LIST = re.compile(r"^\| Models \| `model_type` \|.*?\n\n", re.MULTILINE | re.DOTALL)


def _shown(setting, prefix=""):
    if isinstance(setting, Key):
        return f"{prefix}`{setting.names[0]}`"
    return {True: "yes", False: "no"}.get(setting, setting)


def _notes(family):
    notes = {
        "groups": family.n_group != 1,
        "scale": family.scale != 1.0,
        f"`{family.clamp}`": family.clamp,
        "no gate": not family.gated,
        "biases": family.biased,
        "weight on the input": family.weight_at == "input",
        "hash layers": family.hash_layers,
        "latent projections": family.latent_size,
        "MTP": family.mtp,
    }
    return ", ".join(note for note, applies in notes.items() if applies)


def _row(family):
    shared = "gated" if family.shared_gate else _shown(bool(family.shared_count or family.shared_width))
    routing = [_shown(family.scoring), _shown(family.selection_bias, "if "), _shown(family.renormalize, "if ")]
    return [family.models, ", ".join(f"`{name}`" for name in family.model_types), *routing, shared, _notes(family)]


def updated_page():
    head = ["Models", "`model_type`", "Scores", "Selection bias", "Renormalised", "Shared expert", "Also has"]
    head, *rows = (f"| {' | '.join(cells)} |" for cells in [head, *map(_row, ROWS)])
    page, count = _LIST.subn("\n".join([head, "|---" * 7 + "|", *rows, "\n"]), PAGE.read_text(encoding="utf-8"))
    assert count == 1, f"{PAGE} has {count} lists of families"
    return page


if __name__ == "__main__":
    PAGE.write_text(updated_page(), encoding="utf-8")
