"""SGLang's online quantization (srt/layers/quantization/fp8.py and nvfp4_online.py)."""

from sparkserve.core.plan import Facts
from sparkserve.core.quantizing import Format, Offer, Quantizer

_FORMATS = (
    Format("fp8", "fp8", 80),
    Format("mxfp8", "mxfp8", 100, group=32),
    Format("nvfp4-experts", "nvfp4_online", 100, 103, group=16, dense=False),
)
AFTER_LOADING = ("fp8", "mxfp8")  # these convert only once the whole model is on the GPU at 16 bits


def list_formats(facts: Facts) -> list[Format]:
    return [each for each in _FORMATS if facts.release.table.accepts("--quantization", each.method)]


def offer_settings(facts: Facts, layers: Format | None, head: bool) -> Offer:
    """Return the settings that quantize the layers as they load, or why SGLang cannot."""
    if head or not layers:
        return Offer(obstacle="SGLang does not quantize the output head")
    if facts.checkpoint.quantization.method:
        return Offer(obstacle="the checkpoint is quantized already, and SGLang leaves its other layers as they are")
    return Offer({"quantization": layers.method})


QUANTIZER = Quantizer(list_formats, offer_settings)
