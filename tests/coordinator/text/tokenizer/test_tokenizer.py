"""Compares the C++ tokenizer with Hugging Face `tokenizers`, through tokenizer_driver."""

import json
import random
import shutil
import subprocess
import unicodedata

import pytest
from huggingface_hub import hf_hub_download
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, processors, trainers
from tokenizers import normalizers as norm
from tokenizers import pre_tokenizers as pre

from tests.support.processes import BIN_DIR

CORPUS = [
    "The ferry doesn't leave until 7:45, and we've 1234567 crates. I'LL WAIT; she'd've gone.",
    "Où est passée la clé ? Die Fähre fährt über den großen Fluß. ¿Cuántos años tienes?",
    "Паром отходит утром. Το πλοίο φεύγει το πρωί. İstanbul'a gidiyoruz. Phà rời bến lúc bảy giờ.",
    "渡轮早上七点出发，请带好行李。フェリーは朝に出発します。배는 아침에 떠납니다.",
    "تغادر العَبّارة في الساعة ٧٤٥. המעבורת יוצאת בבוקר. नौका सुबह ७ बजे निकलती है। เรือออกตอนเช้า",
    "def parseHTTPHeader(x):\n\tif x >= 0x1F:  # why\r\n        return {'a': [1.5e-3]}\n\n\n",
    "for (auto& row : rows) {\n    sum += row->at(i);  // a/b\n}\n/* end */\n</div>   \n",
    "Done 😀😀 👩‍👩‍👧 👍🏽 🇳🇴 ❤️ 1️⃣ 🩷 🫨, ½ Ⅷ x² ①②③ ﬁne ＡＢＣ",
    "e\u0301 a\u0323\u0302 a\u0302\u0323 \u1100\u1161\u11a8 \uac00\u11a7 \u212b \u0958 'ſ",
]
ADDED = [
    AddedToken("<|end|>", special=True),
    AddedToken("<|end|>x", normalized=False),
    AddedToken("<｜begin▁of▁turn｜>", special=True),
    AddedToken("<left>", lstrip=True, normalized=False),
    AddedToken("<right>", rstrip=True, special=True),
    AddedToken("<both>", lstrip=True, rstrip=True, normalized=True),
    AddedToken("quay", single_word=True, normalized=False),
    AddedToken("cafe\u0301 noir", normalized=True),
]
# What sits on the edges of the rules: kinds of space, controls, contractions and added tokens.
FRAGMENTS = [
    *" \t\n\r\v\f\0\x1c\x1f\x7f\x85\xa0\xad\u180e\u2003\u200b\u200d\u2028\u3000\ufeff▁_Ⓐ/'",
    *["  ", "    ", "\r\n", "'s", "'RE", "<s>", "</s>", "<0x41>", "café noir", "<|end"],
    *(token.content for token in ADDED),
]

CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
SPACE = r"\s*[\r\n]+|\s+(?!\S)|\s+"
LEAD = r"[^\r\n\p{L}\p{N}]?"
UPPER, LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
LLAMA3 = CONTRACTION + "|" + LEAD + r"\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|" + SPACE
QWEN = LLAMA3.replace("{1,3}", "")
QWEN3_5 = QWEN.replace(r"\p{L}+", r"[\p{L}\p{M}]+").replace(r"\s\p{L}", r"\s\p{L}\p{M}")
LING = (
    rf"'(?i:[sdmt]|ll|ve|re)|{LEAD}+\p{{L}}+|"
    + r"\p{N}| ?[^\s\p{L}\p{N}]++[\r\n]*|\s*[\r\n]|\s+(?!\S)|\s+"
)
TEKKEN = (
    f"{LEAD}{UPPER}*{LOWER}+|{LEAD}{UPPER}+{LOWER}*|" + r"\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|" + SPACE
)
WORDS = [f"{LEAD}{UPPER}*{LOWER}+{CONTRACTION}?", f"{LEAD}{UPPER}+{LOWER}*{CONTRACTION}?"]
O200K = "|".join([*WORDS, r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*", SPACE])
KIMI = r"[\p{Han}]+|" + O200K.replace(r"\p{M}]", r"\p{M}&&[^\p{Han}]]").replace("/]", "]")
DEEPSEEK = [
    r"\p{N}{1,3}",
    "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+",
    r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+|"""
    + r" ?[\p{P}\p{S}]+[\r\n]*|"
    + SPACE,
]


def texts(seed, count=250):
    """The corpus, then seeded mixtures of its slices, of fragments and of random characters."""
    rng = random.Random(seed)

    def part():
        kind = rng.random()
        if kind < 0.45:
            return rng.choice(FRAGMENTS)
        if kind < 0.9:
            line = rng.choice(CORPUS)
            start = rng.randrange(len(line))
            return line[start : start + rng.randint(1, 16)]
        return chr(rng.choice([rng.randrange(0x700), rng.randrange(0x1F000, 0x1FB00)]))

    mixed = ["".join(part() for _ in range(rng.randint(1, 12))) for _ in range(count)]
    return ["", *CORPUS, *FRAGMENTS, *mixed]


def train(normalizer, spelling, alphabet=(), **options):
    """Trains without splitting, so that merges span any boundary the C++ side might miss."""
    tokenizer = Tokenizer(models.BPE(**options))
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizer, spelling
    trainer = trainers.BpeTrainer(
        vocab_size=1500,
        special_tokens=["<unk>", "<s>", "</s>"],
        initial_alphabet=list(alphabet),
        limit_alphabet=300,
        show_progress=False,
    )
    tokenizer.train_from_iterator(texts("training"), trainer)
    return tokenizer


def template(single):
    return processors.TemplateProcessing(single=single, special_tokens=[("<s>", 1), ("</s>", 2)])


def byte_level(*splits, normalizer=None, bos=False, prefix=False, **options):
    spelling = pre.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer = train(normalizer, spelling, pre.ByteLevel.alphabet(), **options)
    steps = [pre.Split(Regex(s), "isolated") if isinstance(s, str) else s for s in splits]
    last = pre.ByteLevel(add_prefix_space=prefix, use_regex=not splits)
    tokenizer.pre_tokenizer = pre.Sequence([*steps, last])
    tokenizer.post_processor = processors.Sequence(
        [processors.ByteLevel(), *([template("<s> $A")] if bos else [])]
    )
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def sentencepiece(scheme=None, split=False, fallback=range(256), fuse_unk=True, decoder=None):
    spelling = pre.Metaspace(split=False)
    config = json.loads(train(None, spelling, unk_token="<unk>", fuse_unk=fuse_unk).to_str())
    vocab = config["model"]["vocab"]
    for byte in fallback:
        vocab.setdefault(f"<0x{byte:02X}>", len(vocab))
    config["model"]["byte_fallback"] = bool(fallback)
    config["pre_tokenizer"] = None
    tokenizer = Tokenizer.from_str(json.dumps(config))
    if scheme:
        tokenizer.pre_tokenizer = pre.Metaspace(prepend_scheme=scheme, split=split)
    else:
        tokenizer.normalizer = norm.Sequence([norm.Prepend("▁"), norm.Replace(" ", "▁")])
    tokenizer.post_processor = template("<s> $A </s>" if split else "<s> $A")
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoder or decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    return tokenizer


def gemma():
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer = sentencepiece(decoder=decoders.Sequence(steps))
    tokenizer.normalizer = norm.Replace(" ", "▁")
    tokenizer.pre_tokenizer = pre.Split(" ", "merged_with_previous")
    return tokenizer


FAMILIES = {
    "gpt2": lambda: byte_level(),
    "gpt2-prefix-space": lambda: byte_level(prefix=True),
    "digit-runs": lambda: byte_level(pre.Digits(individual_digits=False)),
    "llama3-glm4": lambda: byte_level(LLAMA3, bos=True, ignore_merges=True),
    "qwen": lambda: byte_level(QWEN, normalizer=norm.NFC()),
    "qwen3.5": lambda: byte_level(QWEN3_5, normalizer=norm.NFC()),
    "ling": lambda: byte_level(LING, normalizer=norm.NFC()),
    "deepseek": lambda: byte_level(*DEEPSEEK, normalizer=norm.Sequence([])),
    "tekken": lambda: byte_level(TEKKEN, bos=True, ignore_merges=True),
    "gpt-oss": lambda: byte_level(O200K, ignore_merges=True),
    "minimax": lambda: byte_level(
        pre.Split(Regex(O200K), "removed", invert=True), normalizer=norm.NFC()
    ),
    "kimi": lambda: byte_level(KIMI, ignore_merges=True),
    "gemma": gemma,
    "llama2": lambda: sentencepiece(),
    "mistral-first": lambda: sentencepiece("first"),
    "mistral-always": lambda: sentencepiece("always"),
    "mistral-never": lambda: sentencepiece("never"),
    "metaspace-split": lambda: sentencepiece("first", split=True, decoder=decoders.Metaspace()),
    "fused-unknown": lambda: sentencepiece("always", fallback=()),
    "some-bytes-unfused": lambda: sentencepiece("always", fallback=range(0xE0), fuse_unk=False),
}


def drive(folder, requests):
    result = subprocess.run(
        [BIN_DIR / "tokenizer_driver", folder],
        input=json.dumps(requests, ensure_ascii=False).encode(),
        capture_output=True,
        timeout=120,
        check=False,
    )
    assert result.returncode == 0, result.stderr.decode()
    return json.loads(result.stdout)


def save(tokenizer, folder):
    """Returns the tokenizer as `tokenizers` reads it back."""
    tokenizer.save(str(folder / "tokenizer.json"))
    return Tokenizer.from_file(str(folder / "tokenizer.json"))


def check_encoding(reference, folder, cases, add=True):
    answers = drive(folder, [{"text": text, "add": add} for text in cases])
    expected = reference.encode_batch_fast(cases, add_special_tokens=add)
    for text, ids, encoding in zip(cases, answers, expected, strict=True):
        assert ids == encoding.ids, ascii(text)


@pytest.fixture(scope="module", params=["smollm2", *FAMILIES])
def family(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    if request.param == "smollm2":
        path = hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", "tokenizer.json")
        return Tokenizer.from_file(shutil.copy(path, folder)), folder
    tokenizer = FAMILIES[request.param]()
    tokenizer.add_tokens(ADDED)
    return save(tokenizer, folder), folder


@pytest.mark.parametrize("add", [False, True])
def test_encodes_alike(family, add):
    check_encoding(*family, texts(add), add)


def test_decodes_alike_and_streams_the_same_text(family):
    reference, folder = family
    rng = random.Random(1)
    requests = []
    for text in texts("decoding", 100):
        cut = rng.randint(0, len(text))
        prompt = reference.encode(text[:cut]).ids
        ids = reference.encode(text[cut:], add_special_tokens=False).ids
        requests.append({"prompt": prompt, "ids": ids, "skip": rng.random() < 0.5})
    for request, answer in zip(requests, drive(folder, requests), strict=True):
        before = reference.decode(request["prompt"], request["skip"])
        whole = reference.decode(request["prompt"] + request["ids"], request["skip"])
        assert answer["text"] == whole
        assert before + "".join(answer["chunks"]) == whole


def test_decodes_broken_characters_alike(family):
    reference, folder = family
    rng = random.Random(2)
    size = reference.get_vocab_size()
    vocab = reference.get_vocab()
    # A whole character ahead of a broken one, in one run of byte tokens, is the difference that
    # detokenizer.h describes. So only bytes that cannot form one are drawn.
    whole = {vocab.get(f"<0x{byte:02X}>") for byte in range(0xF0) if byte not in range(0x80, 0x90)}
    whole |= {vocab.get(f"<0x{byte:02X}>") for byte in range(0xF1, 0xF5)}
    pool = [i for i in [*range(min(size, 400)), *range(size - 300, size + 9)] if i not in whole]
    requests = [{"prompt": [], "ids": rng.choices(pool, k=12), "skip": True} for _ in range(200)]
    for request, answer in zip(requests, drive(folder, requests), strict=True):
        assert answer["text"] == "".join(answer["chunks"]) == reference.decode(request["ids"])


def test_ignore_merges_takes_whole_words_from_the_vocabulary(tmp_path):
    vocab = {"a": 0, "b": 1, "c": 2, "ab": 3, "abc": 4}
    for ignore in (False, True):
        tokenizer = Tokenizer(models.BPE(vocab, [("a", "b")], ignore_merges=ignore))
        check_encoding(save(tokenizer, tmp_path), tmp_path, ["abc", "abcc", "cab"])


@pytest.fixture(scope="module")
def unsplit():
    return byte_level().to_str()


@pytest.mark.parametrize("invert", [False, True])
@pytest.mark.parametrize(
    "behavior", ["isolated", "removed", "contiguous", "merged_with_previous", "merged_with_next"]
)
def test_split_behaviors(unsplit, behavior, invert, tmp_path):
    tokenizer = Tokenizer.from_str(unsplit)
    for pattern in [". ", Regex(r"\s|\d"), Regex(r"e*"), Regex(r"\p{Han}|\S$|[\u0410-\x{44f}]")]:
        spelling = pre.ByteLevel(add_prefix_space=False, use_regex=False)
        tokenizer.pre_tokenizer = pre.Sequence([pre.Split(pattern, behavior, invert), spelling])
        check_encoding(save(tokenizer, tmp_path), tmp_path, texts(behavior, 20))


@pytest.mark.parametrize(
    "members", [r"a-z&&[^aeiou]", r"^\p{L}&&\p{Lu}", r"[^\s]&&^\]e&&[^a]", r"\d&&\p{L}"]
)
def test_classes_intersect(unsplit, members, tmp_path):
    tokenizer = Tokenizer.from_str(unsplit)
    spelling = pre.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre.Sequence([pre.Split(Regex(f"[{members}]+"), "removed"), spelling])
    check_encoding(save(tokenizer, tmp_path), tmp_path, [*CORPUS, "a^e]&"])


def in_batches(items):
    return ["".join(items[i : i + 500]) for i in range(0, len(items), 500)]


def test_every_character_has_the_same_class(unsplit, tmp_path):
    # The first two planes, without the bulk of the ideographs, Hangul and private use.
    spans = [(0, 0x3500), (0x9F00, 0xAD00), (0xD700, 0xD800), (0xF800, 0x20000), (0x2EB00, 0x2EF00)]
    cases = in_batches([chr(c) for span in spans for c in range(*span)])
    tokenizer = Tokenizer.from_str(unsplit)
    # Only the characters in the class survive, so each one's membership shows in the ids.
    for members in [r"\p{Lu}\p{Lt}\p{N}", r"\p{Ll}\p{M}\s", r"\p{S}\p{P}", r"^\p{L}\p{Cn}"]:
        spelling = pre.ByteLevel(add_prefix_space=False, use_regex=False)
        keep = pre.Split(Regex(f"[{members}]+"), "removed", invert=True)
        tokenizer.pre_tokenizer = pre.Sequence([keep, spelling])
        check_encoding(save(tokenizer, tmp_path), tmp_path, cases)


@pytest.mark.parametrize("form", ["NFC", "NFD", "NFKC", "NFKD"])
def test_normal_forms(unsplit, form, tmp_path):
    # `tokenizers` normalizes by Unicode 9, so the characters come from Python's oldest tables.
    old = unicodedata.ucd_3_2_0
    chars = [chr(c) for c in range(0x30000) if old.decomposition(chr(c))]
    marks = [chr(c) for c in range(0x20000) if old.combining(chr(c))]
    rng = random.Random(form)
    items = [old.normalize(rng.choice(["NFC", "NFD"]), c) + c for c in chars]
    items += [rng.choice(chars) + "".join(rng.choices(marks, k=3)) for _ in range(2000)]
    items += [chr(rng.randrange(0x1100, 0x1200)) for _ in range(3000)]
    tokenizer = Tokenizer.from_str(unsplit)
    tokenizer.normalizer = getattr(norm, form)()
    check_encoding(save(tokenizer, tmp_path), tmp_path, [*CORPUS, *in_batches(items)])
