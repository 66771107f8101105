"""Settings under which the tiny models are streamed."""

from tests.support import tiny

SMALL = {"text": tiny.TEXT, "samples": 8, "seq_len": 32}


def scores(sensitivity):
    """Of one scheme, since other tests add theirs to cached analyses."""
    return sensitivity.to_frame().query("scheme == '4-bit g32'")["kl"].to_numpy()
