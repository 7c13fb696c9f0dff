import numpy as np
import pytest
import torch
import transformers

from bitsweep.baselines.llamacpp import build
from bitsweep.baselines.llamacpp.convert import write_gguf
from bitsweep.baselines.llamacpp.formats import nearest_format
from bitsweep.measure.artifact import Artifact
from bitsweep.measure.generation import generation_of
from bitsweep.models.settings import Model
from bitsweep.results.gguf import GgufFormat
from bitsweep.support.errors import BitsweepError
from bitsweep.support.numerics import relative_error
from bitsweep.sweep.config.resolve import resolve_sweep
from helpers.precisions import bundled


def test_its_rows_need_a_gguf_file_in_the_nearest_format():
    overrides = ["models=[gpt2,resnet18]", "precisions=[w4g32a8]", "baselines=[llamacpp]"]
    text, image = (row for row in resolve_sweep(overrides).rows() if row.is_baseline)
    assert text.artifact_file() == "results/models/gpt2/w4g32a8/llamacpp.gguf"
    assert not any("quantize" in step.name for step in text.steps())
    assert "language models" in image.unsupported
    formats = [nearest_format(bundled(name)) for name in ("w4g32a8", "w4g32", "int8", "bf16")]
    assert formats == [("Q4_0", False), ("Q4_0", True), ("Q8_0", False), ("BF16", False)]
    # With a float embedding, our file is larger than any of pure Q4_0.
    float_tables = bundled("w4g32a8").model_copy(update={"embeddings": False})
    assert nearest_format(float_tables).has_wide_edges


@pytest.mark.skipif(
    not build.is_built(), reason="llama.cpp is not built; a sweep with it does that"
)
def test_it_gives_transformers_logits(tmp_path):
    torch.manual_seed(0)
    config = transformers.GPT2Config(n_embd=64, n_head=2, n_layer=1, initializer_range=0.1)
    config.n_ctx = config.n_positions
    (network := transformers.GPT2LMHeadModel(config).eval()).save_pretrained(tmp_path)
    # The converter knows only published tokenizers.
    transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2").save_pretrained(tmp_path)
    path = tmp_path / "model.gguf"
    write_gguf(Model(source=f"hf:{tmp_path}"), GgufFormat("Q8_0"), None, path)
    tokens = np.random.default_rng(0).integers(0, 50000, (2, 12))
    expected = network(torch.tensor(tokens)).logits.detach().numpy()
    runner = Artifact("llamacpp", path, 2).open(1)
    assert relative_error(runner.run([tokens]), [expected]) < 0.03
    generation = generation_of(runner, None)
    got = [generation.prefill(tokens[0, :9]), *map(generation.decode, tokens[0, 9:])]
    assert relative_error([np.array(got)], [expected[0, 8:]]) < 0.03
    with pytest.raises(BitsweepError, match=r"llama\.cpp cannot load the model"):
        Artifact("llamacpp", tmp_path / "config.json", 1).open(1)
