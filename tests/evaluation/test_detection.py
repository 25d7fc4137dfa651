"""COCO's mAP ranks the detections of all images together, so it is no mean of what each rank would get alone."""

import pytest
import torch
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import polymoe
from tests.helpers.ranks import run_ranks


def images():
    """Some have no objects."""
    generator = torch.Generator().manual_seed(0)
    return [{"id": n, "boxes": 20 + 60 * torch.rand(n % 4, 4, generator=generator)} for n in range(11)]


def detect(batch):
    """Near each object, and once where there is none. Tied scores make the order of the images matter."""
    found = []
    for image in batch:
        generator = torch.Generator().manual_seed(image["id"])
        boxes = torch.cat([image["boxes"], torch.full((1, 4), 9.0)])
        boxes += 3 * torch.randn(boxes.shape, generator=generator)
        found.append({"boxes": boxes, "scores": torch.rand(len(boxes), generator=generator).round(decimals=1)})
    return found


def coco_map(predictions, examples):
    objects = [(image["id"], box) for image in examples for box in image["boxes"].tolist()]
    truth = COCO()
    truth.dataset = {
        "info": {},
        "categories": [{"id": 1}],
        "images": [{"id": image["id"]} for image in examples],
        "annotations": [
            {"id": n, "image_id": image, "category_id": 1, "bbox": box, "area": box[2] * box[3], "iscrowd": 0}
            for n, (image, box) in enumerate(objects, start=1)
        ],
    }
    truth.createIndex()
    detections = [
        {"image_id": image["id"], "category_id": 1, "bbox": box, "score": score}
        for found, image in zip(predictions, examples, strict=True)
        for box, score in zip(found["boxes"].tolist(), found["scores"].tolist(), strict=True)
    ]
    scorer = COCOeval(truth, truth.loadRes(detections), "bbox")
    scorer.evaluate()
    scorer.accumulate()
    scorer.summarize()
    return {"mAP": scorer.stats[0], "AP50": scorer.stats[1]}


def _evaluate(log):
    def predict(batch):
        print("images", *(image["id"] for image in batch))
        return detect(batch)

    return polymoe.evaluate(predict, images(), coco_map, batch_size=2, log=log)


@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_the_map_is_that_of_pycocotools_and_its_printing_is_in_the_log(ranks, tmp_path, capfd):
    expected = coco_map(detect(images()), images())
    assert 0.1 < expected["mAP"] < 0.9
    table = [line for line in capfd.readouterr().out.splitlines() if line.startswith(" Average")]
    assert len(table) == 12

    log = tmp_path / "logs/eval.txt"
    assert (run_ranks(ranks, _evaluate, log) if ranks > 1 else [_evaluate(log)]) == [expected] * ranks
    assert [line for line in log.read_text().splitlines() if line.startswith(" Average")] == table
    assert capfd.readouterr().out == ""
    for rank in range(1, ranks):
        text = (tmp_path / f"logs/eval.rank{rank}.txt").read_text()
        assert text.startswith(f"images {rank} {rank + ranks}\n")
        assert "Average" not in text
