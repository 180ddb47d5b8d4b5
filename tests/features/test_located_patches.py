"""Marks reach the right patches. The reference is paint: a model that sees each mark's colour."""

import random

import numpy as np
import pandas as pd
import PIL.Image
import pytest
import torch
from torch import nn
from torchvision import datasets
from torchvision import transforms as T

import centroid_affinity as ca
from centroid_affinity.core.devices import seeded
from centroid_affinity.data.annotations import join_concepts
from centroid_affinity.data.marks import is_located
from centroid_affinity.data.sources import open_data
from centroid_affinity.features.batching import Inputs
from centroid_affinity.features.extraction import Extraction, Request
from centroid_affinity.features.located import located_targets
from centroid_affinity.features.tokens import TokenChoice
from centroid_affinity.features.views import measure_views

SIZES = [(120, 80), (80, 120), (96, 96), (150, 90)]
CROP = [T.Resize(72), T.CenterCrop(64)]
POOL = nn.Sequential(nn.AvgPool2d(8))


def composed(*steps):
    return T.Compose([*steps, T.ToTensor()])


@pytest.fixture(scope="module")
def painted(tmp_path_factory):
    """Dark pictures with a white box each, their table, and masks. Some lie on their side."""
    root, draw, lines = tmp_path_factory.mktemp("painted"), np.random.default_rng(0), []
    for folder in ("images", "masks/box"):
        (root / folder).mkdir(parents=True)
    for n in range(24):
        (width, height), (w, h) = SIZES[n % 4], draw.integers(26, 44, 2)
        x, y = draw.integers(width - w), draw.integers(height - h)
        pixels = np.zeros((height, width), np.uint8)
        pixels[y : y + h, x : x + w] = 255
        PIL.Image.fromarray(pixels).save(root / f"masks/box/{n}_mask.png")
        image, exif = PIL.Image.fromarray(pixels).convert("RGB"), PIL.Image.Exif()
        if n % 3 == 0:
            image, exif[274] = image.transpose(PIL.Image.Transpose.ROTATE_90), 6
        name = f"{n}.{['jpg', 'png', 'tif', 'webp', 'jpg'][n % 5]}"
        image.save(root / "images" / name, exif=exif, **({} if "tif" in name else {"quality": 98}))
        lines.append((name, "box", x, y, w, h))
    return root, pd.DataFrame(lines, columns=["image", "concept", "x", "y", "width", "height"])


def job_on(data, transform=None, model=POOL, component="0", tokens="patches", per_sample=None):
    request = Request(component, "activations", TokenChoice(tokens, per_sample), None, transform)
    return Extraction(model, data, request, "cpu")


def assert_labels_follow_the_paint(marks, job):
    rows = job.run()["activations"]
    labels, paint = located_targets(marks, job)[0].of_rows(rows)[:, 0], rows.tensor()[:, 0]
    best = rows.pool(paint, "max")[rows.sample]
    inside, outside = (paint > 0.6 * best) & (best > 0.3), (paint < 0.4 * best) & (best > 0.3)
    assert inside.sum() > 50 and (labels[inside] == 1).all() and (labels[outside] == 0).all()


def python_flip(image):
    return image.transpose(PIL.Image.Transpose.FLIP_LEFT_RIGHT) if random.random() < 0.5 else image


@pytest.mark.parametrize(
    "steps",
    [
        CROP,
        [T.Resize((48, 80))],
        [T.Pad((30, 5, 0, 20)), T.Resize((64, 64))],
        [T.RandomResizedCrop(64, (0.3, 1)), T.RandomHorizontalFlip()],
        [*CROP, T.RandomVerticalFlip(0.1)],
        [*CROP, python_flip],
        [T.RandomRotation(40), *CROP],
        [*CROP, T.Grayscale()],
    ],
)
def test_boxes_follow_any_transform(painted, steps):
    assert_labels_follow_the_paint(painted[1], job_on(painted[0] / "images", composed(*steps)))


@pytest.mark.parametrize(
    "recolour",
    [
        T.Normalize([0.5, 0.4, 0.3], [0.2, 0.3, 0.4]),
        lambda x: x.flip(0),
        lambda x: (x - x.mean()) / (x.std() + 1e-6),
        lambda x: (x - x.min()) / (x.max() - x.min() + 1e-6),
        lambda x: x**1.5,
        lambda x: (255 * x).permute(1, 2, 0),
        T.ColorJitter(0.4, 0.4, 0.4, 0.1),
    ],
)
def test_colours_do_not_move_the_view(painted, recolour):
    data, steps = open_data(painted[0] / "images"), [T.Resize((100, 200)), T.CenterCrop((80, 120))]
    views = measure_views(Inputs(data, T.Compose([composed(*steps), recolour]), 0), range(8))
    for view in views.values():
        assert view == pytest.approx(np.array([[0.6, 0], [0, 0.8], [0.2, 0.1]]), abs=0.006)


def test_every_spelling_of_a_box_and_its_mask_agree(painted):
    (root, table), job = painted, job_on(painted[0] / "images", composed(*CROP), per_sample=20)
    x, y, w, h = (table[name] for name in ("x", "y", "width", "height"))
    names, rows = {"filename": table.image, "class": "box"}, job.run()["activations"]
    masks = [f"masks/box/{n}_mask.png" for n in range(24)]
    pd.DataFrame({**names, "mask": masks}).to_csv(root / "masks.csv", index=False)
    spellings = [
        {"width": 999, "height": 999, "xmin": x, "ymin": y, "xmax": x + w, "ymax": y + h},
        {"x1": x, "y1": y, "x2": x + w, "y2": y + h},
        {"x_center": x + w / 2, "y_center": y + h / 2, "w": w, "h": h},
        {"bbox_x": x, "bbox_y": y, "bbox_width": w, "bbox_height": h},
    ]
    others = [pd.DataFrame(names | spelling)[::-1] for spelling in spellings]
    others += [root / "masks", str(root / "masks/box"), {"box": root / "masks/box"}]
    others += [root / "masks.csv", [table[:9], table[9:]]]
    expected = located_targets(table, job)[0].of_rows(rows)
    assert expected.sum() > 20
    for marks in others:
        targets = located_targets(marks, job)[0]
        assert targets.names == ["box"] and targets.of_rows(rows).equal(expected)


@pytest.mark.parametrize("size", [(32, 32), (32, 48), (39, 55)])
def test_points_skip_class_tokens_registers_and_the_leftover_strip(size):
    import timm

    with seeded(0):
        vit = timm.models.VisionTransformer(
            size, 8, 1, 0, embed_dim=12, depth=1, num_heads=1, reg_tokens=2
        ).eval()
        x, y = torch.randint(size[1], (40,)), torch.randint(size[0], (40,))
    pictures = torch.zeros(40, 1, *size)
    pictures[torch.arange(40), 0, y, x] = 9
    marks = pd.DataFrame({"image": range(40), "concept": "spot", "x": x, "y": y})
    job = job_on(pictures, None, vit, "pos_drop", "all")
    rows, targets = job.run()["activations"], located_targets(marks, job)[0]
    tokens, labels = rows.tensor().view(40, -1, 12), targets.of_rows(rows).view(40, -1)
    is_lit = (tokens - tokens.median(0).values).norm(dim=-1) > 1e-4
    assert labels[:, :3].isnan().all() and labels[:, 3:].equal(is_lit[:, 3:].float())
    assert targets.of(torch.arange(40))[:, 0].equal(is_lit.any(1).float())


def test_each_component_has_its_own_grid(painted):
    model = nn.Sequential(nn.AvgPool2d(8), nn.AvgPool2d(2))
    job = job_on(painted[0] / "images", composed(*CROP), model, ["0", "1"])
    targets, features = located_targets(painted[1], job)[0], job.run()
    for component in "01":
        rows = features[component, "activations"]
        labels = targets.columns(torch.tensor([True])).of_rows(rows)[:, 0]
        assert np.corrcoef(labels, rows.tensor()[:, 0])[0, 1] > 0.8


class ColumnByColumn(nn.Module):
    def __init__(self):
        super().__init__()
        self.cut, self.mix = nn.Conv2d(3, 6, 8, 8), nn.Linear(6, 6)

    def forward(self, x):
        return self.mix(self.cut(x).transpose(2, 3).flatten(2).transpose(1, 2)).mean(1)


def test_tokens_in_another_order_are_refused(painted):
    job = job_on(painted[0] / "images", composed(*CROP), ColumnByColumn(), "mix")
    with pytest.raises(ca.InputError, match="not the image's patches, row by row"):
        located_targets(painted[1], job)


def test_what_is_cropped_hidden_or_not_looked_at(painted):
    lines = [("3.webp", "a", 2, 45, 1), ("3.webp", "b", 75, 45, 1), ("3.webp", "c", 75, 45, 0)]
    marks = pd.DataFrame(
        [*lines, ("1.png", *[None] * 4)], columns=["image", "part", "x", "y", "visible"]
    )
    job = job_on(painted[0] / "images", composed(*CROP), tokens="mean")
    with pytest.warns(ca.CentroidAffinityWarning, match="no line count as unknown: 22,"):
        targets, _ = located_targets(marks, job)
    values = dict(zip(job.data.samples.paths, targets.of(torch.arange(24)).tolist(), strict=True))
    assert not targets.by_row and values["3.webp"] == [0, 1, 0] and values["1.png"] == [0, 0, 0]
    assert np.isnan(values["2.tif"]).all()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: t.assign(**{n: t[n] / 150 for n in t.columns[2:]}), "between 0 and 1"),
        (lambda t: t.assign(**{n: t[n] * 3 for n in t.columns[2:]}), "outside its image.*resized"),
        (lambda t: t.rename(columns={"x": "y", "y": "x", "width": "h", "height": "w"}), "EXIF"),
        (lambda t: t.set_axis(["image", "concept", "x0", "y0", "x1", "y1"], axis=1), "ends before"),
        (lambda t: t.assign(y="top"), "row 0: 'x', 'y'.* must be numbers"),
        (lambda t: t.assign(x=["1,200", *t.x[1:]]), "separator of thousands"),
        (lambda t: t.assign(height=None), "must be numbers"),
        (lambda t: t.assign(concept=""), "row 0: the concept is missing"),
        (lambda t: t.assign(image="other/" + t.image + ".gif"), "matches no sample"),
        (lambda t: t[["image", "concept"]].assign(bbox="[1, 2, 3, 4]"), "two corners, or"),
        (lambda t: t[["image", "concept"]].assign(start=1, end=2), "marks texts"),
        (lambda t: t[["image", "concept"]].assign(mask="gone.png"), "there is no mask"),
        (lambda t: [t, pd.DataFrame({"dark": 1}, t.image)], "mixes marks"),
        (lambda t: "cub:parts", "CUB's own folder"),
    ],
)
def test_unclear_marks_name_the_cause(painted, change, message):
    with pytest.raises(ca.CentroidAffinityError, match=message):
        located_targets(change(painted[1]), job_on(painted[0] / "images", composed(*CROP)))


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (T.Pad(60, padding_mode="reflect"), "bends, repeats or hides"),
        (
            lambda image: image.crop(image.convert("1", dither=0).getbbox()).crop((-9, -9, 60, 60)),
            "",
        ),
        (lambda image: image.rotate(np.random.default_rng().uniform(0, 360)), ""),
    ],
)
def test_a_transform_that_cannot_be_followed_is_refused(painted, step, message):
    job = job_on(painted[0] / "images", composed(step, T.Resize((64, 64))))
    with pytest.raises(ca.InputError, match=f"{message}.*marks cannot be followed"):
        located_targets(painted[1], job)


@pytest.mark.filterwarnings("ignore::centroid_affinity.CentroidAffinityWarning")
def test_a_dataset_that_crops_for_itself_is_refused(painted):
    with pytest.raises(ca.InputError, match="pass that as transform"):
        located_targets(painted[1], job_on(datasets.ImageFolder(painted[0], composed(*CROP))))


def test_ordinary_concepts_are_not_marks(painted):
    names = {"image": ["a.png", "b.png"]}
    box = {"x": [3, 9], "y": [4, 8], "w": [5, 5], "h": [7, 2]}
    flags = dict.fromkeys(["left", "top", "right", "bottom"], (0, 1))
    for columns in (
        flags,
        {"x": [0.2, 0.4], "y": [0.1, 1]},
        {"label": "cat", **box, "wet": [0, 1]},
    ):
        assert not is_located(pd.DataFrame(names | columns))
    assert not is_located(pd.DataFrame({**names, "label": "cat", **box}), ["label"])
    assert not any(map(is_located, (None, ["tests", "docs"], "words.txt", np.eye(2))))


def test_cub_finds_its_own_parts_and_boxes(tmp_path):
    files = {
        "images.txt": "7 gull/a.png\n9 gull/b.png",
        "classes.txt": "1 gull",
        "image_class_labels.txt": "7 1\n9 1",
        "train_test_split.txt": "7 1\n9 0",
        "bounding_boxes.txt": "9 8.0 8.0 8.0 8.0\n7 0.0 0.0 16.0 8.0",
        "parts/parts.txt": "1 left eye\n2 right eye",
        "parts/part_locs.txt": "7 1 3.0 3.0 1\n7 2 12.0 3.0 1\n9 1 0.0 0.0 0\n9 2 3.0 12.0 1",
    }
    for folder in ("parts", "images/gull"):
        (tmp_path / folder).mkdir(parents=True)
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    for name, colour in (("a", "red"), ("b", "blue")):
        PIL.Image.new("RGB", (16, 16), colour).save(tmp_path / f"images/gull/{name}.png")
    job = job_on(tmp_path, T.ToTensor())
    (targets, origin), rows = located_targets(None, job), job.run()["activations"]
    assert targets.names == ["bird", "eye"] and origin == "CUB's parts, CUB's boxes"
    assert targets.of_rows(rows).T.tolist() == [[1, 1, 0, 0, 0, 0, 0, 1], [1, 1, 0, 0, 0, 0, 1, 0]]
    assert located_targets("cub:parts", job)[0].names == ["eye"]
    assert located_targets(None, job_on(tmp_path, T.ToTensor(), tokens="mean")) is None


def test_stored_rows_get_labels_that_calibrate_takes(painted, tmp_path):
    (root, table), transform = painted, composed(T.RandomResizedCrop(64, (0.5, 1)))
    given = {"transform": transform, "seed": 3}
    ca.extract(
        POOL, root / "images", "0", spaces="activations", tokens="patches", out=tmp_path, **given
    )
    rows = ca.load(tmp_path)["activations"]
    labels = ca.locate(POOL, root / "images", table, rows, **given)
    white = ca.as_dictionary(atoms=torch.eye(3), encode=lambda x: x.relu())
    judged = ca.calibrate(white, labels, rows[rows.position % 2 == 0], per_concept=True)
    assert judged.loc["box", "correlation"] > 0.9
    with pytest.raises(ca.InputError, match="other rows than the stored ones"):
        ca.locate(POOL, root / "images", table, rows, transform=transform)
    with pytest.raises(ca.InputError, match="which are for calibrate"):
        ca.audit(None, rows, labels)
    with pytest.raises(ca.InputError, match="Call locate on all the rows"):
        ca.calibrate(white, labels[:100], rows, per_concept=True)


def test_warnings_name_no_folder_of_this_machine(painted):
    root, table = painted
    paths = [str(root / "images" / name) for name in table.image]
    job, strays = (
        job_on(root / "images", T.Compose([T.Resize((32, 32)), T.ToTensor()])),
        [str(root / "x.png"), "C:\\Users\\me\\y.png"],
    )
    marks = pd.concat([table.assign(image=paths), table[:2].assign(image=strays)])
    flags = pd.DataFrame({"image": [*paths, paths[0], *strays], "c": [0, 1] * 12 + [0] * 3})
    with pytest.warns(ca.CentroidAffinityWarning) as caught:
        located_targets(marks, job)
        join_concepts(flags, job.data)
    said = " ".join(str(warning.message) for warning in caught)
    assert (
        said.count("'.../x.png', '.../y.png'") == 2 and "repeats the rows for '.../0.jpg'" in said
    )
