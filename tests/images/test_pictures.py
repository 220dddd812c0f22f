"""The forms in which images come, and those that are refused."""

import json
import pickle
import sys

import pytest
from picture_files import as_file, data_url
from PIL import Image
from runs import write_jsonl
from scripted import Observes, play
from vision_models import noise, showing

import envs
from envs import Reply
from envs.base import image_part, image_sources
from verbatim import pictures
from verbatim.data.files import Rows
from verbatim.data.rows import prompt_of
from verbatim.data.tasks import DataOptions, load_tasks
from verbatim.pictures import as_picture
from verbatim.user_error import UserError
from verbatim.vision import load_processor

A, B = noise(1), noise(2)


def test_every_form_of_an_image_is_one_picture(tmp_path):
    A.save(tmp_path / "a.bmp")
    forms = [A, tmp_path / "a.bmp", str(tmp_path / "a.bmp"), as_file(A), data_url(A), {"bytes": as_file(A, "TIFF")}]
    first, *others = map(as_picture, forms)
    assert all(other is first for other in others) and first != as_picture(B)
    assert first.pixels().tobytes() == A.tobytes() and pickle.loads(pickle.dumps(first)) is first


@pytest.mark.parametrize(
    ("image", "expected"),
    [
        (Image.new("RGBA", (2, 2), (0, 0, 0, 0)), (255, 255, 255)),
        (Image.new("RGB", (2, 2), (9, 8, 7)).quantize(), (9, 8, 7)),
        (Image.new("L", (2, 2), 100), (100, 100, 100)),
        (Image.new("I;16", (2, 2), 25700), (100, 100, 100)),
    ],
    ids=lambda value: getattr(value, "mode", ""),
)
def test_other_modes_become_rgb(image, expected):
    assert as_picture(as_file(image)).pixels().getpixel((0, 0)) == expected


def test_a_photo_is_turned_upright():
    exif = Image.Exif()
    exif[0x0112] = 6
    upright = as_picture(as_file(A, exif=exif)).pixels()
    assert upright.tobytes() == A.rotate(-90, expand=True).tobytes()


def tasks_of(file, splits=("train",)):
    return load_tasks(splits, "gsm8k", {}, str(file), None, DataOptions())


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (None, "bad.png: No such file"),
        (as_file(A)[:-200], "cannot read the image bad.png"),
        (as_file(A, "JPEG")[:-200], "truncated"),
        (b"%!PS-Adobe-3.0 EPSF-3.0", "none of PNG"),
        (as_file(Image.new("1", (8000, 8000)))[:100], "8000 x 8000 pixels, and the limit"),  # Only its header is there.
        ("http://127.0.0.1:9/a.png", "never fetched"),
    ],
    ids=["missing", "cut png", "cut jpeg", "eps", "huge", "url"],
)
def test_a_bad_image_is_an_error_that_names_its_row(content, expected, tmp_path):
    A.save(tmp_path / "good.png")
    if isinstance(content, bytes):
        (tmp_path / "bad.png").write_bytes(content)
    names = ["good.png", content if isinstance(content, str) else "bad.png"]
    file = write_jsonl(tmp_path / "rows.jsonl", [{"prompt": "Q", "image": name, "answer": 1} for name in names])
    with pytest.raises(UserError, match=f"rows.jsonl, row 2: .*{expected}"):
        tasks_of(file)


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        (
            {"prompt": [{"role": "user", "content": "<image>Is<image>?"}], "images": ["a.png", "b.png"]},
            [A, "Is", B, "?"],
        ),
        ({"prompt": "Which?", "images": [{"path": "a.png"}, {"image": "b.png"}]}, [A, B, "Which?"]),
        (
            {
                "prompt": [{"role": "user", "content": [{"type": "text", "text": "Is"}, {"type": "image"}]}],
                "image": "b.png",
            },
            ["Is", B],
        ),
        ({"prompt": [{"role": "user", "content": [{"type": "image", "path": "a.png"}]}]}, [A]),
        ({"conversations": [{"from": "human", "value": "<image>Is"}], "image": "a.png"}, [A, "Is"]),
    ],
)
def test_a_rows_images_go_to_their_marks_from_paths_beside_the_file(row, expected, tmp_path):
    A.save(tmp_path / "a.png")
    B.save(tmp_path / "b.png")
    task = tasks_of(write_jsonl(tmp_path / "rows.jsonl", [row | {"answer": 1}]))["train"][0]
    (message,) = prompt_of(pickle.loads(pickle.dumps(task.row)))
    shown = [part.get("text") or as_picture(image_part(part)["image"]) for part in message["content"]]
    assert shown == [part if isinstance(part, str) else as_picture(part) for part in expected]


def test_an_image_that_the_processor_refuses_is_found_at_start_up(vision_model, tmp_path):
    A.save(tmp_path / "good.png")
    noise(0, (900, 4)).save(tmp_path / "strip.png")
    rows = [{"prompt": "Q", "image": name, "answer": 1} for name in ("good.png", "strip.png")]
    file = str(write_jsonl(tmp_path / "rows.jsonl", rows))
    options = DataOptions(check_takes_images=lambda: load_processor(vision_model("qwen2_vl"), {}))
    with pytest.raises(UserError, match="row 2: the model's processor refuses .*aspect ratio"):
        load_tasks(["train"], "gsm8k", {}, file, None, options)
    options.skip_bad_rows = True
    (task,) = load_tasks(["train"], "gsm8k", {}, file, None, options)["train"]
    assert task.row["image"] == "good.png"


def test_marks_and_images_must_be_equally_many():
    with pytest.raises(ValueError, match="1 images, and 2 places"):
        prompt_of({"prompt": "<image><image>", "images": ["a.png"]})


@pytest.mark.parametrize("as_feature", [False, True])
def test_parquet_holds_the_bytes_and_the_split_goes_by_image(as_feature, tmp_path):
    import datasets

    files = [as_file(noise(number % 30, (4, 4))) for number in range(60)]
    table = datasets.Dataset.from_list([{"prompt": "Q", "images": [{"bytes": one}], "answer": 1} for one in files])
    if as_feature:
        table = table.cast_column("images", datasets.List(datasets.Image()))
    table.to_parquet(tmp_path / "rows.parquet")
    sets = tasks_of(tmp_path / "rows.parquet", ["train", "eval"])
    train, held_out = (
        [as_picture(image_sources(prompt_of(t.row))[0]) for t in sets[s].sample(-1)] for s in ("train", "eval")
    )
    assert held_out and len(set(train)) + len(set(held_out)) == 30
    assert len({task.id for task in sets["train"].sample(-1)}) == len(set(train))


def test_too_many_images_are_refused_before_any_is_read():
    paths = [{"type": "image", "image": f"{number}.png"} for number in range(pictures.MAX_EPISODE_IMAGES + 1)]
    assert "at most 64 images" in play(Observes(opening=[{"role": "user", "content": paths}])).error
    earlier = pictures.with_pictures([showing(*[noise(number, (2, 2)) for number in range(64)])], [])
    assert pictures.with_pictures([showing(noise(0, (2, 2)))], earlier)
    with pytest.raises(UserError, match="at most 64"):
        pictures.with_pictures([showing(A)], earlier)


def test_count_draws_that_many_shapes_and_gives_a_miss_another_look():
    def shapes(messages):
        """Each lies in a cell of its own, and covers the middle of that."""
        (image,) = image_sources(messages)
        return sum(image.getpixel((x, y)) != (255, 255, 255) for x in (64, 192, 320) for y in (64, 192, 320))

    env = envs.load("count")()
    for task in env.tasks("eval")[:15:2]:
        opening = env.reset(task)
        miss = env.step(Reply("", f"{task['count']} or 9"))
        assert shapes(opening) == shapes(miss.observation) == task["count"] and opening != miss.observation
        assert (miss.done, env.step(Reply("", f"{task['count']}.")).reward) == (False, 0.5)
    env.reset({"seed": 0, "count": 3, "shape": "circle"})
    assert env.step(Reply("", "There are three.")).reward == 1


def test_the_policy_sees_an_image_that_the_judge_reads_as_a_word():
    judge = envs.load("judge")("unused", "m")
    assert image_sources(judge.reset({"prompt": "What is it?", "image": A})) == [A]
    assert judge.case["conversation"] == [{"role": "user", "content": "[image]What is it?"}]


def test_a_command_gets_images_that_it_can_open(tmp_path):
    A.save(tmp_path / "a.png")
    (row,) = Rows(str(write_jsonl(tmp_path / "a.jsonl", [{"images": ["a.png"], "image": "python:3.12"}])))
    row["images"] += [A, as_file(A), {"bytes": as_file(A), "path": None}, data_url(A)]
    copy_input = f"import sys; open({str(tmp_path / 'given')!r}, 'w').write(sys.stdin.read()); print(1)"
    envs.load("command")([sys.executable, "-c", copy_input]).run(row, envs.Endpoint("unused", "key", "m"))
    given = json.loads((tmp_path / "given").read_text())
    assert given["image"] == "python:3.12" and given["images"][0] == str(tmp_path / "a.png")
    assert [as_picture(image) for image in given["images"]] == [as_picture(A)] * 5
