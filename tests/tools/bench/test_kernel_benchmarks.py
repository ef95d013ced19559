import numpy as np
import pytest

from tritspec import Error
from tritspec.backends.contract import Backend
from tritspec.tools.bench import kernels
from tritspec.tools.bench.harness import plot
from tritspec.tools.bench.harness.cases import CASES, Case, case_vector, work
from tritspec.tools.bench.harness.kernel_run import require
from tritspec.tools.bench.harness.picture_file import check_picture, save_picture
from tritspec.tools.conform.contracts import CONTRACTS


@pytest.mark.parametrize("size", ["small", "full"])
def test_every_contract_is_timed(size):
    assert {case.contract for case in CASES if case.size == size} == {each.name for each in CONTRACTS}


def test_work_counts_a_matrix_at_its_packed_size():
    inputs, outputs, weights = 2 * 256 * 4, 2 * 32 * 4, 32 * 8 * 18  # a q4_0 block of 32 takes 18 bytes
    vector = case_vector(Case("small", "linear-q4_0", rows=2, columns=256, outputs=32))
    assert work(vector) == {"bytes": inputs + outputs + weights, "operations": 2 * 2 * 256 * 32}


def test_a_wrong_result_is_not_timed(monkeypatch):
    monkeypatch.setitem(kernels.BACKENDS, "wrong", Backend("wrong", {"add": np.subtract}))
    with pytest.raises(AssertionError, match=r"LINEAR-3: element \[0, 0\]"):
        kernels.test_kernel(None, None, Case("small", "add", 2, 256), "wrong")


def product(rows, seconds):
    names = {"case": "full-linear-q4_0", "contract": "linear-q4_0", "backend": "fast"}
    return names | {
        "rows": rows,
        "seconds": seconds,
        "bytes": 1e7,
        "operations": rows * 4e7,
        "read_bandwidth": 2e10,
    }


def test_the_plot_shows_the_roofline_and_the_cost_of_rows(tmp_path):
    figures = [product(4, 0.0015), product(1, 0.001)]
    roofline, cost = plot.draw(figures, "title").axes
    measured, roof = (line.get_xydata() for line in roofline.lines)
    assert measured == pytest.approx(np.array([[4, 40], [16, 160 / 1.5]]))
    assert roof[:, 1] == pytest.approx(np.minimum(20 * roof[:, 0], 160 / 1.5))
    assert cost.lines[0].get_xydata().tolist() == [[1, 1], [4, 1.5]]

    save_picture(tmp_path / "plot.svg", plot.draw(figures, "title"))
    assert "q4_0, fast" in (tmp_path / "plot.svg").read_text("utf-8")


def test_several_backends_share_one_chart_of_any_kernels():
    slow = {"backend": "slow"}
    norm = {"case": "full-rms_norm", "backend": "slow", "seconds": 0.004}
    times, roofline, _ = plot.draw([product(1, 0.001), product(1, 0.002) | slow, norm], "title").axes
    assert [label.get_text() for label in times.get_yticklabels()] == ["full-linear-q4_0", "full-rms_norm"]
    points = {line.get_label(): line.get_xydata().tolist() for line in times.lines}
    assert points == {"fast": [[1, 0]], "slow": [[2, 0], [4, 1]]}
    assert [line.get_label() for line in roofline.lines[:2]] == ["q4_0, fast", "q4_0, slow"]
    assert len(plot.draw([norm], "title").axes) == 1


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda folder: check_picture(folder / "plot.txt"), "end its name with .png"),
        (lambda folder: check_picture(folder / "missing" / "plot.png"), "make the folder"),
        (lambda folder: plot.draw([], "title"), "nothing to draw"),
        (lambda folder: require("no_such_module", "plot"), r"no-such-module: pip install 'tritspec\[plot\]'"),
    ],
)
def test_a_mistake_is_an_error(tmp_path, mistake, message):
    with pytest.raises(Error, match=message):
        mistake(tmp_path)
