"""MiMo-V2.5's FP8 `qkv_proj` decodes to plain Q, K, V order, or is refused."""

import pytest
import torch

import workbench as wb
from tests.support import published
from workbench.checkpoint.opening import open_source
from workbench.checkpoint.reader import Reader

QKV = "model.layers.0.self_attn.qkv_proj"


def source_of(folder, rows=(768, 384, 256), restarts=True, change=None, **config):
    """One block. Also returns the values of its `qkv_proj`."""
    torch.manual_seed(0)
    codes, scales, parts = published.chunked_fp8(*(0.05 * torch.randn(n, 160) for n in rows), 2, restarts)
    tensors = {f"{QKV}.weight": codes, f"{QKV}.weight_scale_inv": scales}
    if change:
        change(tensors)
    return published.saved(folder, tensors, published.MIMO | config), torch.cat(parts)


@pytest.mark.parametrize(
    "case",
    [
        pytest.param({}, id="12 rows of scales, where one grid has 11"),
        pytest.param({"restarts": False}, id="one grid over all chunks"),
        pytest.param({"rows": (768, 768, 512), "hybrid_layer_pattern": [1]}, id="whole blocks, two key heads a chunk"),
        pytest.param({"rows": (256, 128, 64), "head_dim": 64, "v_head_dim": 32}, id="4 rows of scales either way"),
        pytest.param({"rows": (768, 384, 384), "v_head_dim": None}, id="values as wide as keys"),
    ],
)
def test_any_run_of_rows_decodes_exactly(tmp_path, case):
    folder, values = source_of(tmp_path, **case)
    source = open_source(folder)
    layer, reader = source.layout.by_name[QKV], Reader(source)
    assert torch.equal(reader.weight(layer), values)
    for rows in (range(3, 4), range(100, 430), range(250, len(values))):
        assert torch.equal(torch.cat(list(reader.runs(layer, 7, rows=rows))), values[rows.start : rows.stop])


def test_other_families_and_16_bit_copies_keep_their_order(tmp_path):
    folder, values = source_of(tmp_path / "other", restarts=False, model_type="unheard_of")
    found = Reader(open_source(folder)).plain(f"{QKV}.weight")
    assert torch.equal(found[:384], values[:384].bfloat16())
    assert torch.equal(found[384:576], values[768:960].bfloat16())
    plain = published.saved(tmp_path / "plain", {f"{QKV}.weight": values}, published.MIMO)
    assert torch.equal(Reader(open_source(plain)).plain(f"{QKV}.weight"), values)


@pytest.mark.parametrize(
    ("case", "words"),
    [
        ({"change": lambda t: t.update({f"{QKV}.weight_scale_inv": torch.ones(14, 2)})}, r"\[12, 2\] or \[11, 2\]"),
        ({"change": lambda t: t.update({f"{QKV}.weight_scale": t.pop(f"{QKV}.weight_scale_inv")})}, "not known"),
        ({"hybrid_layer_pattern": [1]}, "not 2 chunks of 1024 rows"),
        ({"hybrid_layer_pattern": []}, "no hybrid_layer_pattern that covers"),
        ({"num_attention_heads": 3}, "2 chunks do not divide"),
        ({"head_dim": "wide"}, "no valid head_dim"),
    ],
)
def test_what_the_config_does_not_explain_is_refused(tmp_path, case, words):
    with pytest.raises(wb.WorkbenchError, match=words):
        wb.inspect(source_of(tmp_path, **case)[0])
