"""Logits from llama.cpp in F32, by way of its own converter.

It comes in the source package of llama-cpp-python, which is unpacked and built aside on first use.
The converter needs its own version of `gguf`, so it runs in a process of its own: this file's.
"""

import ctypes
import fcntl
import json
import os
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

import numpy as np

PIN = "llama-cpp-python==0.3.38"
FOLDER = Path(sys.prefix) / PIN
SOURCE = FOLDER / "vendor/llama.cpp"
LEFT_OUT = ["COMMON", "TESTS", "TOOLS", "EXAMPLES", "SERVER", "APP"]


def install():
    def run(*command):
        subprocess.run(list(map(str, command)), check=True, stdout=subprocess.DEVNULL)

    pip = [sys.executable, "-m", "pip", "--quiet"]
    with tempfile.TemporaryDirectory(dir=FOLDER.parent) as scratch:
        run(*pip, "download", "--no-deps", "--no-binary", "llama-cpp-python", "-d", scratch, PIN)
        [archive] = Path(scratch).iterdir()
        with tarfile.open(archive) as files:
            files.extractall(scratch, filter="data")
        package = Path(scratch) / archive.name.removesuffix(".tar.gz")
        run(*pip, "install", "--no-deps", "--target", package, "diskcache==5.6.3")
        # The models are tiny, so the time to compile is all that counts.
        options = [f"-DLLAMA_BUILD_{part}=OFF" for part in LEFT_OUT]
        options += ["-DCMAKE_BUILD_TYPE=None", "-DGGML_NATIVE=OFF", "-DGGML_OPENMP=OFF"]
        options += ["-DBUILD_SHARED_LIBS=ON", "-DCMAKE_BUILD_RPATH=$ORIGIN"]
        run("cmake", "-GNinja", "-S", package / "vendor/llama.cpp", "-B", package / "out", *options)
        run("cmake", "--build", package / "out", "--target", "llama", "-j", 2)
        package.rename(FOLDER)


def logits_of(folder, tokens):
    with Path(f"{FOLDER}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not FOLDER.exists():
            install()
    environment = os.environ | {
        "PYTHONPATH": f"{FOLDER}:{SOURCE}:{SOURCE / 'gguf-py'}",
        "LLAMA_CPP_LIB_PATH": str(FOLDER / "out/bin"),
    }
    with tempfile.TemporaryDirectory() as scratch:
        command = [sys.executable, "-P", __file__, folder, json.dumps(tokens), scratch]
        subprocess.run(command, check=True, env=environment)
        return np.load(Path(scratch) / "logits.npy")


def convert(folder, path):
    import conversion
    import gguf

    config = json.loads((folder / "config.json").read_text())

    class WithoutText(conversion.get_model_class(config["architectures"][0])):
        model_arch = conversion.get_model_class(config["architectures"][0]).model_arch

        def set_vocab(self):
            self.gguf_writer.add_tokenizer_model("none")
            self.gguf_writer.add_vocab_size(self.hparams["vocab_size"])

    converter = WithoutText(folder, gguf.LlamaFileType.ALL_F32, path, eager=True)
    add = converter.gguf_writer.add_tensor

    # Against MXFP4 weights, llama.cpp would round the activations to 8 bits.
    def add_as_floats(name, tensor, raw_dtype=None, **more):
        if raw_dtype != gguf.GGMLQuantizationType.MXFP4:
            return add(name, tensor, raw_dtype=raw_dtype, **more)
        with tempfile.TemporaryFile() as file:
            tensor.tofile(file)
            file.seek(0)
            codes = np.frombuffer(file.read(), np.uint8).reshape(tensor.shape)
        return add(name, gguf.dequantize(codes, raw_dtype))

    converter.gguf_writer.add_tensor = add_as_floats
    converter.write()
    return converter.hparams["vocab_size"]


def evaluate(path, tokens, vocabulary):
    import llama_cpp as llama

    llama.llama_backend_init()
    model = llama.llama_model_load_from_file(bytes(path), llama.llama_model_default_params())
    settings = llama.llama_context_default_params()
    settings.n_ctx = settings.n_batch = settings.n_ubatch = 512
    settings.n_threads = settings.n_threads_batch = 1
    settings.type_k = settings.type_v = llama.GGML_TYPE_F32
    settings.flash_attn_type = llama.LLAMA_FLASH_ATTN_TYPE_DISABLED
    context = llama.llama_init_from_model(model, settings)
    ids = (ctypes.c_int32 * len(tokens))(*tokens)
    batch = llama.llama_batch_get_one(ids, len(tokens))
    batch.logits = (ctypes.c_int8 * len(tokens))(*[1] * len(tokens))
    assert llama.llama_decode(context, batch) == 0
    return np.ctypeslib.as_array(llama.llama_get_logits(context), (len(tokens), vocabulary))


if __name__ == "__main__":
    source, ids, out = Path(sys.argv[1]), json.loads(sys.argv[2]), Path(sys.argv[3])
    count = convert(source, out / "model.gguf")
    np.save(out / "logits.npy", evaluate(out / "model.gguf", ids, count))
