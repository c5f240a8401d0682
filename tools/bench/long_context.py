"""How the attention of GLM-5.3-Flash and DeepSeek V4 Flash grows with the context.

    python -m tools.bench.long_context [NAME...]

Each shape has one layer of every kind whose cost depends on the context, at its full width and in
int4. Its MLP and vocabulary are tiny, so that they hide nothing.
"""

import sys
import tempfile
from pathlib import Path

from tests.support.published import INDEXED, Config, write_published
from tools.bench.shape import bench

CONTEXTS = (4000, 32000)
TINY: Config = {"vocab_size": 1024, "n_routed_experts": 1, "num_experts_per_tok": 1}
TINY |= {"moe_intermediate_size": 128, "intermediate_size": 128}
CUTS: dict[str, Config] = {
    "glm-5.3-flash": {"num_hidden_layers": 1, "layer_types": [INDEXED]},
    "deepseek-v4-flash": {"num_hidden_layers": 2, "compress_ratios": [4, 128]},
}


def main() -> None:
    print("shape               context  prefill ms/token  decode ms/token")
    for name in sys.argv[1:] or CUTS:
        with tempfile.TemporaryDirectory() as folder:
            model = write_published(name, Path(folder), **TINY | CUTS[name])
            for context in CONTEXTS:
                sizes = ["--prefill", context, "--decode", 128]
                report = bench(model, "--load-format", "dummy", "-q", "int4", "--tp", 1, *sizes)
                prefill, decode = (
                    1e3 / report[f"{part}_tokens_per_s"] for part in ("prefill", "decode")
                )
                print(f"{name:18}  {context:7}  {prefill:16.2f}  {decode:15.2f}", flush=True)


if __name__ == "__main__":
    main()
