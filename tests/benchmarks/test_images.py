import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.datasets import cifar

from avalanche_sparsegpm import benchmarks
from avalanche_sparsegpm.benchmarks import AlexNet, MultiHeadAlexNet, image_folder_shift, superdog40
from avalanche_sparsegpm.benchmarks.cifar100 import CLASSES, SUPERCLASSES
from avalanche_sparsegpm.benchmarks.loading import image_cache
from avalanche_sparsegpm.benchmarks.loading.class_list import read_class_list

from .test_streams import collate_dataset

CLASS_TABLE = "class,label,task\ncat,pet,1\nlion,wild,1\ndog,pet,2\nwolf,wild,2\n"
ANIMALS = ["cat", "lion", "dog", "wolf"]


@pytest.fixture
def class_table_path(tmp_path):
    (tmp_path / "classes.csv").write_text(CLASS_TABLE)
    return tmp_path / "classes.csv"


@pytest.fixture
def pickled_cifar(tmp_path, monkeypatch):
    """CIFAR-100 in torchvision's layout. Each pixel value is the image's class index."""
    monkeypatch.setattr(cifar, "check_integrity", lambda *_: True)
    directory = tmp_path / "cifar-100-python"
    directory.mkdir()
    for name, copies in (("train", 4), ("test", 1)):
        labels = list(range(100)) * copies
        data = np.repeat(np.array(labels, np.uint8), 3072).reshape(-1, 3072)
        (directory / name).write_bytes(pickle.dumps({"data": data, "fine_labels": labels}))
    (directory / "meta").write_bytes(pickle.dumps({"fine_label_names": CLASSES}))
    return tmp_path


def get_fine_classes(experience):
    x, y, task = collate_dataset(experience.dataset)
    fine = ((x[:, 0, 0, 0] * 0.2673 + 0.5071) * 255).round().long()
    return set(zip(fine.tolist(), y.tolist(), task.tolist(), strict=True))


def test_cifar_shift_has_one_fine_class_per_superclass_in_each_task(pickled_cifar):
    benchmark = benchmarks.cifar100_shift(root=pickled_cifar, validation=0.25)
    tasks = [get_fine_classes(experience) for experience in benchmark.train_stream]
    assert [sorted(label for _, label, _ in task) for task in tasks] == [list(range(20))] * 5
    assert len({fine for task in tasks for fine, _, _ in task}) == 100
    assert all(CLASSES[fine] in SUPERCLASSES[label] and t == 0 for task in tasks for fine, label, t in task)
    assert (
        tasks
        == list(map(get_fine_classes, benchmark.test_stream))
        == list(map(get_fine_classes, benchmark.valid_stream))
    )
    assert [len(stream[0].dataset) for stream in benchmark.streams.values()] == [60, 20, 20]
    fine = collate_dataset(benchmark.test_stream[0].dataset)[0][:, 0, 0, 0]
    assert not torch.equal(fine, fine.sort().values), "evaluation samples must not be sorted by class"
    assert get_fine_classes(benchmarks.cifar100_shift(root=pickled_cifar, seed=1).train_stream[0]) != tasks[0]


def test_split_cifar_has_task_labels_for_pickle_and_directory_layouts(pickled_cifar, tmp_path):
    for split in ("train", "test"):
        for index, name in enumerate(CLASSES):
            (directory := tmp_path / "folders" / split / name).mkdir(parents=True)
            Image.new("RGB", (32, 32), (index,) * 3).save(directory / "0.png")
    for root in (pickled_cifar, tmp_path / "folders"):
        experience = benchmarks.split_cifar100(root=root).test_stream[3]
        assert get_fine_classes(experience) == {(30 + label, label, 3) for label in range(10)}
        assert experience.task_labels == [3]
    with pytest.raises(FileNotFoundError, match="CIFAR-100 is not in"):
        benchmarks.split_cifar100(root=tmp_path / "nowhere")
    with pytest.raises(ValueError, match="from 1 to 10"):
        benchmarks.split_cifar100(11, root=pickled_cifar)


def test_superdog40_reads_imagenet_and_stanford_dogs(tmp_path, photos):
    breeds = read_class_list(Path(benchmarks.__file__).with_name("superdog40.tsv")).names
    photos(tmp_path / "imagenet/train", [*breeds, "n01440764"], 2, 8)
    photos(tmp_path / "imagenet/val", breeds, 1, 8)
    (tmp_path / "imagenet/test").mkdir()
    photos(tmp_path / "stanford/Images", [f"{wnid}-some-breed" for wnid in breeds], 5, 8)
    for root, sizes in (("imagenet", [10, 5]), ("stanford", [20, 5])):
        benchmark = superdog40(root=tmp_path / root)
        assert [len(stream[7].dataset) for stream in benchmark.streams.values()] == sizes
        assert {(*e.classes_in_this_experience, e.task_label) for e in benchmark.train_stream} == {(0, 1, 2, 3, 4, 0)}

    def load_test_images(seed):
        return collate_dataset(superdog40(root=tmp_path / "stanford", seed=seed).test_stream[0].dataset)[0]

    assert torch.equal(load_test_images(0), load_test_images(0))
    assert not torch.equal(load_test_images(0), load_test_images(1))


def test_converts_image_modes_to_rgb_and_caches_decoding(tmp_path, class_table_path, photos, monkeypatch):
    photos(tmp_path / "train", ANIMALS[1:], 1)
    photos(tmp_path / "val", ANIMALS, 1)
    (directory := tmp_path / "train" / "Cat").mkdir()
    grey = Image.new("RGB", (50, 30), (128,) * 3)
    grey.convert("L").save(directory / "grey.JPG")
    grey.convert("CMYK").save(directory / "cmyk.jpeg")
    grey.convert("RGBA").save(directory / "png.JPEG", "PNG")
    Image.fromarray(np.full((9, 9), 128 * 257, np.uint16)).save(directory / "deep.PNG")
    for other_name in ("notes.txt", "Thumbs.db", "._grey.JPG"):
        (directory / other_name).write_text("not an image")
    x, y, _ = collate_dataset(image_folder_shift(tmp_path, class_table_path, image_size=16).train_stream[0].dataset)
    assert x[y == 0].shape == (4, 3, 16, 16)
    assert torch.allclose(x[y == 0][:, 0], torch.tensor((128 / 255 - 0.485) / 0.229), atol=0.03)

    monkeypatch.setattr(image_cache, "decode_center_crop", None)
    benchmark = image_folder_shift(tmp_path, class_table_path, image_size=16, seed=1)
    assert isinstance(benchmark.train_stream[0].dataset[0].store._images, np.memmap)


def test_errors_name_missing_classes_and_corrupt_images(tmp_path, class_table_path, photos):
    photos(tmp_path / "photos", ["cat", "dog"], 2)
    with pytest.raises(FileNotFoundError, match="2 classes: lion, wolf"):
        image_folder_shift(tmp_path / "photos", class_table_path)
    photos(tmp_path / "photos", ["lion", "wolf"], 2)
    corrupt_path = tmp_path / "photos/wolf/1.png"
    corrupt_path.write_bytes(corrupt_path.read_bytes()[:200])
    with pytest.raises(ValueError, match=r"wolf.1\.png cannot be read"):
        image_folder_shift(tmp_path / "photos", class_table_path)


@pytest.mark.parametrize(
    "content",
    [
        "\ufeff" + CLASS_TABLE.replace("\n", "\r\n"),
        CLASS_TABLE.replace(",", ";") + ";;\n\n",
        CLASS_TABLE.replace(",", "\t").replace("class\tlabel", "Class\tLABEL"),
        "My animals\n\n" + CLASS_TABLE.replace(",", " , ").replace("dog , pet", '"dog", Pet'),
        CLASS_TABLE.replace("dog,pet", "dog,\uff30et."),
        CLASS_TABLE.replace("dog,pet", "dog,\u200bpet\0"),
        "task,note,label,class\n2.0,,pet,dog\n01,x,pet,cat\n\n1,,wild,lion\n2,,wild,wolf",
    ],
)
def test_class_list_parser_accepts_format_variants(content, class_table_path):
    expected = read_class_list(class_table_path)
    class_table_path.write_bytes(content.encode())
    assert read_class_list(class_table_path) == expected == (tuple(ANIMALS), (0, 1, 0, 1), (0, 0, 1, 1))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLASS_TABLE.replace("label", "lable").encode(), "needs a header row"),
        ((CLASS_TABLE + "Cat,wild,2").encode(), "line 6: the class 'Cat' is already on line 2"),
        ((CLASS_TABLE + "fox,wild").encode(), "line 6: the task is missing"),
        ((CLASS_TABLE + "fox,wild,two").encode(), "line 6: the task 'two' is not a number"),
        ((CLASS_TABLE + "fox,wild,task 2").encode(), "line 6: the task 'task 2' is not a number"),
        (CLASS_TABLE.encode("utf-16"), "not UTF-8"),
        (b"class,label,task\n", "lists no classes"),
    ],
)
def test_rejects_invalid_class_lists(content, message, class_table_path):
    class_table_path.write_bytes(content)
    with pytest.raises(ValueError, match=message):
        read_class_list(class_table_path)


@pytest.mark.parametrize("size", [32, 64, 100])
def test_alexnet_initialization_is_independent_of_dropout(size):
    def build_alexnet(dropout):
        torch.manual_seed(0)
        return AlexNet(5, image_size=size, dropout=dropout)

    without_dropout, with_dropout, x = build_alexnet(False), build_alexnet(True), torch.randn(2, 3, size, size)
    assert not torch.equal(with_dropout(x), without_dropout(x))
    assert torch.equal(with_dropout.eval()(x), without_dropout(x))
    assert without_dropout.fc5.weight.var().item() == pytest.approx(1 / 2048, rel=0.01)


def test_multi_head_alexnet_selects_head_by_task_label():
    model, x = MultiHeadAlexNet(3, 4).eval(), torch.randn(4, 3, 32, 32)
    mixed = model(x, torch.tensor([2, 0, 2, 0]))
    assert torch.equal(mixed[::2], model.forward_single_task(x, 2)[::2])
    assert torch.equal(mixed[1::2], model.forward_single_task(x, 0)[1::2])
