"""The files by which sentence-transformers makes an embedding model of a checkpoint."""

import json

MODES = ["cls_token", "mean_tokens", "max_tokens", "lasttoken"]


def add_pooling(folder, mode):
    """The vectors are pooled by one of MODES, and then normalized."""
    kinds = {"Transformer": "", "Pooling": "1_Pooling", "Normalize": "2_Normalize"}
    modules = [
        {"idx": i, "name": str(i), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for i, (kind, path) in enumerate(kinds.items())
    ]
    (folder / "modules.json").write_text(json.dumps(modules))
    width = json.loads((folder / "config.json").read_text())["hidden_size"]
    config = {f"pooling_mode_{one}": one == mode for one in MODES}
    (folder / "1_Pooling").mkdir()
    (folder / "1_Pooling/config.json").write_text(
        json.dumps({"word_embedding_dimension": width} | config)
    )
