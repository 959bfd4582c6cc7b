from unittest.mock import patch

import numpy as np
from matplotlib.axes import Axes

from longhaul.models.custom.figure import Example, draw


def test_a_field_has_one_kind_of_scale_in_all_samples(tmp_path):
    flat, peaked = np.ones((16, 16)), np.ones((16, 16))
    peaked[8, 8] = 1e4
    examples = [Example("", {"frames": each, "other": flat}) for each in (flat, peaked)]
    with patch.object(Axes, "imshow", autospec=True, side_effect=Axes.imshow) as shown:
        draw(tmp_path / "figure.png", "", examples, {})
    assert [call.kwargs["norm"] for call in shown.call_args_list] == ["symlog", None] * 2
