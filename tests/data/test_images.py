"""Rows with images in each layout and file, for RL, SFT and DPO."""

import base64
import csv
import gzip
import json
import tracemalloc
from io import BytesIO, StringIO

import pyarrow
import pytest
import vision
from pyarrow import parquet

from baton.chat.messages import as_messages, images_of, parts_of
from baton.config import DataConfig, ModelConfig, load_config
from baton.data import load_conversations, load_preferences, load_prompts, stash
from baton.errors import DataError
from baton.images import read_image
from baton.model import ModelSource
from baton.records import keyed
from baton.run.settings import of_prompts


def png(seed, size=(24, 16)):
    vision.picture(seed, size).save(buffer := BytesIO(), "PNG")
    return buffer.getvalue()


def url(data):
    return f"data:image/png;base64,{base64.b64encode(data).decode()}"


def user(*parts):
    each = [{"type": "text", "text": part} if isinstance(part, str) else part for part in parts]
    return {"role": "user", "content": each}


def said(text):
    return {"role": "assistant", "content": text}


A, B = png(1), png(2)
NAMES = {read_image(A, ""): "[A]", read_image(B, ""): "[B]"}
SLOT, PART_A, PART_B = ({"type": "image"} | more for more in ({}, {"image": A}, {"image": B}))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return vision.save(tmp_path_factory.mktemp("model"), "qwen2_5_vl")


@pytest.fixture(scope="module")
def source(folder):
    return ModelSource.open(ModelConfig(path=folder))


@pytest.fixture
def read(source, tmp_path, monkeypatch):
    """Load rows. The files a.png and b.png lie in the working folder, and swapped in set/."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "set").mkdir()
    for name, data in {"a.png": A, "b.png": B, "set/a.png": B, "set/b.png": A, "bare": A}.items():
        (tmp_path / name).write_bytes(data)

    def read(rows, load=None, most=None, **settings):
        config, tokenizer, processor = (
            DataConfig(train=rows, **settings),
            source.tokenizer,
            source.processor,
        )
        if load:
            return load(rows, config, tokenizer, source.stop_ids, most, "data.train", processor)[0]
        return load_prompts(
            rows, config, tokenizer, most, "data.train", processor=processor
        ).prompts

    return read


def seen(prompt):
    """Its messages, with the names of the images. Its spans must have the same ones."""
    chat = as_messages(prompt.content)
    assert [span.image for span in prompt.images] == images_of(*chat)
    texts = (
        "".join(p.get("text") or NAMES.get(p.get("image"), "") for p in parts_of(m)) for m in chat
    )
    return "|".join(texts)


def chat(*parts, **more):
    return {"prompt": [user(*parts)], **more}


LAYOUTS = [
    ({"prompt": "q", "image": "a.png"}, "[A]q"),
    ({"prompt": "q", "image": "bare"}, "[A]q"),
    ({"prompt": "", "image": A}, "[A]"),
    ({"prompt": "q", " Images": ["b.png", None, {"bytes": A, "path": None}]}, "[B][A]q"),
    ({"prompt": "q", "images": '["a.png", "a.png"]'}, "[A][A]q"),
    ({"prompt": "q", "images": str([{"bytes": A, "path": None}])}, "[A]q"),
    ({"prompt": "q", "image": A, "images": [url(A)]}, "[A]q"),
    ({"prompt": "q", "image": None, "images": [B]}, "[B]q"),
    *(({"prompt": "q", "images": blank}, "q") for blank in (None, [], "", "[]", "N/A", {})),
    ({"prompt": "an <image> tag", "image": "python:3.11"}, "an <image> tag"),
    ({"prompt": "q", "image": "docker://ubuntu"}, "q"),
    ({"prompt": "x<image>y<image>", "images": [B, A]}, "x[B]y[A]"),
    ({"question": "<image>q", "choices": ["x", "y"], "image": A}, "[A]q\n\nA. x\nB. y"),
    (chat("q", PART_A, choices=["x", "y"]), "q[A]\n\nA. x\nB. y"),
    (chat(SLOT, "q", SLOT, images=[A, B]), "[A]q[B]"),
    (chat(SLOT | {"index": 1}, SLOT | {"index": 0}, "q", images=[A, B]), "[B][A]q"),
    (chat(PART_A, "q", images=["a.png"]), "[A]q"),
    (chat({"image": "b.png"}, {"text": "q", "image": None, "type": None}), "[B]q"),
    (chat({"type": "image_url", "image_url": {"url": url(A), "detail": "low"}}, "q"), "[A]q"),
    (
        chat({"type": "input_image", "image_url": url(A)}, {"type": "input_text", "text": "q"}),
        "[A]q",
    ),
    (
        chat({"type": "image", "path": "a.png", "text": None}, {"type": "image", "url": "b.png"}),
        "[A][B]",
    ),
    ({"prompt": json.dumps([user({"type": "image", "image": url(B)}, "q")])}, "[B]q"),
    ({"prompt": [{"role": "user", "content": "q", "images": [url(A).partition(",")[2]]}]}, "[A]q"),
    (
        {"messages": [{"role": "system", "content": "s"}, user("q"), said("r")], "image": A},
        "s|[A]q",
    ),
    (
        {
            "image": ["a.png", "b.png"],
            "conversations": [
                {"from": speaker, "value": text}
                for speaker, text in zip(
                    ("human", "gpt") * 2, ("<image>\nq", "<image>", "u<image>", "r"), strict=True
                )
            ],
        },
        "[A]\nq|<image>|u[B]",
    ),
]


@pytest.mark.parametrize(("row", "wanted"), LAYOUTS, ids=range(len(LAYOUTS)))
def test_each_layout_puts_its_images_in_their_places(read, row, wanted):
    before = repr(row)
    assert seen(*read([row])) == wanted
    assert repr(row) == before


def test_settings_compose_with_images(read):
    row = {"question": "q", "image": "a.png", "scan": "b.png", "messages": [user(PART_B, "m")]}
    assert seen(*read([row], prompt_template="{{ question }}?")) == "[A]q?"
    assert seen(*read([row], prompt_template="{{ question }}{{ IMAGE }}?")) == "q[A]?"
    assert seen(*read([row], image_key="Scan")) == "[B]q"
    assert seen(*read([row], image_folder="set")) == "[B]q"
    assert seen(*read([row | {"image": None}], prompt_template="{{ messages }}")) == "[B]m"
    assert seen(*read([row | {"image": []}], prompt_template="{{ image }}?")) == "?"
    with pytest.raises(DataError, match="images it would lose"):
        read([row], prompt_template="{{ messages[0].content[1].text }}")
    with pytest.raises(DataError, match=r"image_key is 'scans'.*scan"):
        read([row], image_key="scans")


def test_the_ids_are_those_of_the_models_processor(read, folder):
    row = {"prompt": "x<image>y<image>z", "images": [A, png(3, (40, 16))], "system": "s"}
    pictures = [{"type": "image", "image": vision.picture(*p)} for p in ([1], [3, (40, 16)])]
    messages = [{"role": "system", "content": "s"}, user("x", pictures[0], "y", pictures[1], "z")]
    [wanted] = vision.inputs(vision.load(folder)[1], messages)["input_ids"].tolist()
    assert list(read([row])[0].token_ids) == wanted
    assert [p.index for p in read([row, {"prompt": "q"}], most=len(wanted) - 1)] == [1]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"prompt": "<image><image>", "images": [A]}, "2 <image> mark.*1 image"),
        ({"prompt": "<image>", "images": [A, B]}, "1 <image> mark.*2 image"),
        ({"prompt": "<image>", "images": []}, "1 <image> mark.*0 image"),
        (chat(SLOT, images=[A, B]), "1 part.*2 image"),
        (chat(SLOT | {"index": 1}, images=[A]), "index 1"),
        (chat(PART_A, images=[B]), "other images"),
        (chat({"image": "c.png"}), "c.png' is not there"),
        ({"prompt": "q", "image": A, "images": [B]}, "different images"),
        ({"prompt": "q", "image": "lost"}, "names no image"),
        ({"prompt": "q", "images": [{"image": A, "min_pixels": 4}]}, "min_pixels"),
        ({"prompt": "q", "images": [A[:-99]]}, "cannot be decoded"),
        ({"prompt": "q", "images": [png(0, (900, 1))]}, "processor refuses"),
        ({"prompt": "<video>", "videos": [{"video": "a.mp4"}]}, "no video"),
        ({"prompt": "q", "audio": "a.wav"}, "no audio"),
        (
            {"messages": [user("q"), {"role": "assistant", "content": [PART_A]}]},
            "answer has an image",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_row_whose_images_do_not_fit_is_named(read, row, message):
    with pytest.raises(DataError, match=f"^data.train, row 2: .*{message}"):
        read([{"prompt": "q", "image": A}, row])


def test_an_image_that_the_model_does_not_get_is_pointed_out(read, load, caplog):
    read([{"prompt": "q", "picture": {"bytes": A}}, {"prompt": "q", "messages": [user(PART_A)]}])
    assert "data.image_key=picture" in caplog.text
    assert "data.prompt_key=messages" in caplog.text
    with pytest.raises(DataError, match=r"row 1: there is an image, but .* text only"):
        load([{"prompt": "q", "image": A}])


def test_a_mark_without_an_image_is_pointed_out_where_the_model_takes_images(read, load, caplog):
    load([row := {"prompt": "<image>q"}])
    assert not caplog.text
    read([{"prompt": "<image>q", "image": A}, row])
    assert "1 of 2 rows (first: data.train, row 2), the prompt has an <image> mark" in caplog.text


def _csv(rows):
    writer = csv.DictWriter(text := StringIO(), rows[0], delimiter=";")
    writer.writeheader()
    writer.writerows(row | {"images": json.dumps(row["images"])} for row in rows)
    return text.getvalue().encode()


def _parquet(rows):
    parquet.write_table(pyarrow.Table.from_pylist(rows), buffer := BytesIO())
    return buffer.getvalue()


WRITERS = {
    "rows.jsonl": lambda rows: "\n".join(map(json.dumps, rows)).encode(),
    "pandas.json": lambda rows: json.dumps(rows).replace("/", "\\/").encode(),
    "wide.json": lambda rows: json.dumps(rows, indent=1).encode("utf-16"),
    "rows.json.gz": lambda rows: gzip.compress(json.dumps(rows).encode(), 1),
    "rows.csv": _csv,
    "rows.parquet": _parquet,
}


@pytest.mark.parametrize("name", WRITERS)
def test_a_file_gives_its_rows_whole_with_paths_from_its_folder(read, tmp_path, monkeypatch, name):
    monkeypatch.setattr(stash, "_CHUNK_BYTES", 37)
    cells = [["a.png"], [], [url(A), url(B).partition(",")[2]], ["b.png"]]
    rows = [{"prompt": "q", "images": cell, "page": f'<img src="{url(B)}">'} for cell in cells]
    (tmp_path / "set" / name).write_bytes(WRITERS[name](rows))
    prompts = read(f"set/{name}")
    assert list(map(seen, prompts)) == ["[B]q", "q", "[A][B]q", "[A]q"]
    assert {prompt.columns["page"] for prompt in prompts} == {rows[0]["page"]}
    assert [image.read() for image in prompts[2].columns["images"]] == [A, B]


def test_the_image_feature_is_read_wherever_its_data_set_is(read, datasets, tmp_path):
    features = datasets.Features(prompt=datasets.Value("string"), image=datasets.Image())
    cells = {"prompt": ["q"] * 3, "image": [A, None, str(tmp_path / "b.png")]}
    dataset = datasets.Dataset.from_dict(cells, features)
    dataset.save_to_disk("saved")
    dataset.to_parquet("hub/train.parquet")
    for given in ("saved", "hub", "hub/train.parquet", dataset, dataset.to_pandas(), list(dataset)):
        config = load_config({"model.path": "m", "data.train": given}, command="sft")
        prompts = read(config.data.train)
        pixels = [[span.image.open().tobytes() for span in prompt.images] for prompt in prompts]
        assert pixels == [[vision.picture(1).tobytes()], [], [vision.picture(2).tobytes()]]
        assert not any(span.image.data for prompt in prompts for span in prompt.images)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["rows.jsonl", "rows.csv", "rows.parquet"])
def test_a_files_images_are_never_all_in_memory(read, tmp_path, name):
    rows = [{"prompt": "q", "images": [url(A + bytes([n]) * 200_000)]} for n in range(100)]
    (tmp_path / name).write_bytes(WRITERS[name](rows))
    read(rows[:1])
    tracemalloc.start()
    try:
        prompts, (kept, peak) = read(name), tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert [prompt.images[0].image.read()[-1] for prompt in prompts] == list(range(100))
    assert kept < 1e6
    assert peak < 17e6  # of 27 MB


def test_an_image_is_not_held_to_the_limit_of_a_row(read):
    [prompt] = read([{"prompt": "q", "image": A + bytes(17_000_000)}])
    assert len(prompt.images[0].image.read()) > 17_000_000


@pytest.mark.parametrize("load", [None, load_conversations, load_preferences])
def test_the_fingerprint_has_an_images_bytes_and_not_its_path(read, load):
    rows = [
        {"prompt": "q", "chosen": "x", "rejected": "y", "image": i} for i in (A, "set/b.png", B)
    ]
    one, moved, other = (of_prompts(read([row], load), None) for row in rows)
    assert one == moved != other


def trained(source, row):
    """Each sequence's text, with its images by name and its loss in brackets."""
    names, texts = {image.key: name for image, name in NAMES.items()}, []
    for example in (e for rollout in row.rollouts() for e in rollout.examples(None)):
        ids, mask = example.prompt_ids + example.response_ids, example.response_mask
        assert keyed(tuple(max(token, 0) for token in ids), example.images) == ids
        text, last = "", None
        for token, has_loss in zip(ids, (0,) * len(example.prompt_ids) + mask, strict=True):
            piece = (
                names[token] * (token != last)
                if token < 0
                else source.tokenizer.decode([token], skip_special_tokens=True)
            )
            text, last = text + (f"({piece})" if has_loss and piece else piece), token
        texts.append(text)
    return texts


TURNS = [user(SLOT, "q"), said("r"), user("u", SLOT, "v"), said("s")]


@pytest.mark.parametrize(
    ("row", "settings", "wanted"),
    [
        ({"prompt": "q", "completion": "r", "image": A}, {}, "u:[A]qa:(r)"),
        ({"prompt": "<image>q", "completion": "r", "image": A}, {"raw_text": True}, "[A]q(r)"),
        (
            {"text": "r", "image": A},
            {"prompt_template": "{{ image }}q", "answer_key": "text"},
            "u:[A]qa:(r)",
        ),
        ({"messages": TURNS, "images": [A, B]}, {}, "u:[A]qa:(r)u:u[B]va:(s)"),
        (chat(SLOT, "q", image=A, choices=["x", "y"], answer=1), {}, "u:[A]q\n\nA. x\nB. ya:(B)"),
        (chat(PART_A, "q", completion=[user("q"), said("r")]), {}, "u:[A]qa:(r)"),
    ],
    ids=range(6),
)
def test_sft_rows_keep_their_images(read, source, row, settings, wanted):
    assert trained(source, *read([row], load_conversations, **settings)) == [wanted]


def test_images_follow_a_restart_and_count_towards_the_limit(read, source, monkeypatch):
    template = source.tokenizer.chat_template
    monkeypatch.setattr(source.tokenizer, "chat_template", template)
    forgetful = template.replace("{{ m.content }}", "{{ m.content if loop.last }}")
    rows = [{"messages": TURNS, "images": [A, B]}, {"prompt": "q", "completion": "r"}]
    row, _ = read(
        rows,
        load_conversations,
        chat_template=forgetful.replace("loop.last", "loop.last or m.role == 'user'"),
    )
    assert trained(source, row) == ["u:[A]qa:(r)", "u:[A]qa:u:u[B]va:(s)"]
    assert len(read(rows, load_conversations, most=row.length - 1)) == 1
    with pytest.raises(DataError, match="an image and a text, but no prompt"):
        read([{"text": "r", "image": A}], load_conversations)


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "q", "chosen": "x", "rejected": "y", "images": [A]},
        chat(SLOT, "q", chosen=[said("x")], rejected=[said("y")], images=[A]),
        chat(PART_A, "q", chosen=[user("q"), said("x")], rejected=[user("q"), said("y")]),
        {
            "chosen": [user(SLOT, "q"), said("x")],
            "rejected": [user(SLOT, "q"), said("y")],
            "image": A,
        },
    ],
    ids=range(4),
)
def test_both_answers_of_a_pair_follow_its_image(read, source, row):
    assert trained(source, *read([row], load_preferences)) == ["u:[A]qa:(x)", "u:[A]qa:(y)"]


def test_answers_to_different_images_are_no_pair(read):
    answers = {"chosen": [user(PART_A, "q"), said("x")], "rejected": [user(PART_B, "q"), said("y")]}
    with pytest.raises(DataError, match="do not answer the same prompt"):
        read([answers], load_preferences)
    with pytest.raises(DataError, match="with other images"):
        read([chat(PART_A, "q", **answers)], load_preferences)
