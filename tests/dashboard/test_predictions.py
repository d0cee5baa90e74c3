import base64
import html
import io
import re
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect
from streamlit.testing.v1 import AppTest

import tensorkeep as tk
from tensorkeep_dashboard.components import attachments
from tensorkeep_dashboard.context import Context
from tensorkeep_dashboard.views.predictions import values
from tensorkeep_dashboard.views.predictions.history import History, histories
from tensorkeep_dashboard.views.predictions.roles import guess
from tests.dashboard.using import HOSTILE, params, visit

IMAGE, SCAN = (3, 32, 32), (4, 9, 32, 32)


def text_of(markup):
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", markup)).split())


def layers(markup, name):
    """The pixels of each picture of the field `name`, as RGBA."""
    sources = re.findall(rf'src="data:image/png;base64,([^"]*)" alt="{name}"', markup)
    return [np.array(Image.open(io.BytesIO(base64.b64decode(each)))) for each in sources]


def marked(markup, name):
    return [np.argwhere(each[..., 3]).tolist() for each in layers(markup, name)]


def markup_of(app):
    assert not app.exception
    markup = "".join(each.proto.body for each in app.get("html"))
    assert "could not be drawn" not in markup
    return markup


def predictions_view(context):
    from tensorkeep_dashboard.views.predictions import page

    page.render(context, context.runs())


def view(registry, **address):
    """The markup of the large cards with all before them, and that of the rest."""
    context = Context(registry, (), read_only=True)
    app = AppTest.from_function(predictions_view, args=(context,), default_timeout=60)
    app.query_params.update({name: str(value) for name, value in address.items()})
    cards, _, rest = markup_of(app.run()).partition("Over training")
    return cards, rest


@pytest.mark.parametrize(
    ("shapes", "changing", "roles"),
    [
        ({"image": IMAGE, "mask": (32, 32)}, [], "image,,mask"),
        ({"image": IMAGE, "mask": (32, 32), "pred_mask": (32, 32)}, [], "image,mask,pred_mask"),
        ({"image": IMAGE, "mask": (32, 32), "unet": (32, 32)}, ["unet"], "image,mask,unet"),
        ({"t2": SCAN, "gt/seg": SCAN[1:], "seg": SCAN[1:], "id": ()}, [], "t2,gt/seg,seg"),
        ({"x": IMAGE, "y": (), "y_hat": ()}, [], "x,y,y_hat"),
        ({"img": IMAGE, "label": (), "predLabel": (), "logits": (10,)}, [], "img,label,logits"),
        ({"scan": SCAN, "logits": SCAN, "pred": SCAN[1:]}, [], "scan,,pred"),
        (
            {"prompt": (), "reference": (), "generated_text": ()},
            [],
            "prompt,reference,generated_text",
        ),
        ({"sample": IMAGE, "index": ()}, [], ",,sample"),
        ({}, [], ",,"),
    ],
)
def test_the_fields_roles_are_guessed(shapes, changing, roles):
    assert ",".join(guess(shapes, changing)) == roles


@pytest.mark.parametrize(
    ("name", "prediction", "label", "shown"),
    [
        ("pred", 1, 1, "dog right"),
        ("pred", 0, "dog", "cat wrong"),
        ("out", [0.25, 0.75], 0, "dog wrong dog 75.0% cat label 25.0%"),
        ("out", [0.25, 0.75], [0, 1], "dog right dog label 75.0% cat 25.0%"),
        ("logits", [np.log(1.5), 0.0], "cat", "cat right cat label 60.0% dog 40.0% The softmax"),
        ("logit", np.log(4), 1, "dog right dog label 80.0% cat 20.0%"),
        ("prob", 0.1, 1.0, "cat wrong cat 90.0% dog label 10.0%"),
        (
            "logits",
            [2.0, -np.log(3), 1],
            [1, 0, 1],
            "0, 2 right 0 label 88.1% 2 label 73.1% 1 25.0%",
        ),
        ("probs", [0.0, 0.2, 0.2, 0.2, 0.2, 0.1, 0.1], 0, "5 10.0% 0 label 0.0% 6 of 7 classes."),
        ("probs", [0.9, 0.85, 0.1], [1, 0, 0], "0, 1 wrong"),
        ("logits", [np.nan, 1.0], 1, "NaN among the scores"),
        ("pred", 2.5, 4, "2.5 -1.5 from the label"),
        ("box", [1.0, 2.0], [2.0, 5.0], "1, 2 mean absolute error 2"),
        ("tokens", [5, 6, 7], [5, 9, 7], "5, 6, 7 2 of 3 equal the label"),
        ("pred", [*range(4000), np.nan], None, "4,001 values; the axis spans 0 to 3,999"),
        ("pred", HOSTILE, HOSTILE, f"{HOSTILE} equal"),
    ],
)
def test_a_prediction_is_set_against_its_label(name, prediction, label, shown):
    label = None if label is None else np.array(label)
    judged = values.judged(name, np.array(prediction), label, ["cat", "dog"], brief=False)
    assert shown in text_of(judged)


def test_the_words_that_differ_from_the_label_are_marked():
    texts = np.array("a cat on the <mat>"), np.array("the cat on the <rug>")
    judged = values.judged("text", *texts, [], brief=False)
    assert re.findall("<mark>(.*?)</mark>", judged) == ["a", "mat"]


def test_large_attachments_make_a_shorter_overview():
    def steps(size):
        attached = [tk.Attachment(str(i), "p", "r", "val", i, size, None) for i in range(15)]
        return [each.step for each in History(attached).overview()]

    assert steps(1) == [0, 2, 4, 6, 8, 10, 12, 14]
    assert (steps(60 * 10**6), steps(10**9)) == ([0, 7, 14], [])


def test_masks_lie_over_one_slice_of_the_scan_at_each_step(registry):
    scan, masks = np.random.default_rng(0).normal(size=(2, *SCAN)), np.zeros((3, 2, *SCAN[1:]), int)
    for column in range(3):
        masks[column, 1, 7, 20, column] = 1
    with registry.start_run("r", signature=tk.Signature(labels=["air", "gland"])) as run:
        run.log_samples("val", {"image": scan, "label": masks[2], "pred": masks[0]}, step=10)
        run.log_samples("val", {"pred": masks[1]}, step=20)
    cards, strip = view(registry, sample=1, slice0=7, versus="default/r")
    assert marked(cards, "label") == [[[20, 2]]]
    assert marked(cards, "pred") == [[[20, 1]], [[20, 0]]]
    assert marked(strip, "pred") == [[[20, 0]], [[20, 1]]]
    assert len(layers(cards, "image")) == 4
    assert re.search(
        "Input image, from step 10 .* Step 20 pred Step 10 pred .* gland", text_of(cards)
    )


def test_a_denoised_image_is_not_laid_over_its_input(registry):
    noisy, clean = np.random.default_rng(0).integers(256, size=(2, 1, *IMAGE), dtype="u1")
    with registry.start_run("r") as run:
        run.log_samples("val", {"input": noisy, "target": clean, "pred": clean}, step=1)
    cards, _ = view(registry)
    assert len(layers(cards, "input")) == 1
    assert (layers(cards, "pred")[0][..., :3] == clean[0].transpose(1, 2, 0)).all()


def test_steps_that_repeat_or_lack_something_say_so(registry):
    with registry.start_run("r") as run:
        run.log_samples("val", {"label": [1, 2], "pred": [7, 8]}, step=5)
        run.log_samples("val", {"label": [1, 2], "loss": [0.5, 0.25]}, step=9)
        run.log_samples("val", {"label": [1], "pred": [3]}, step=7)
        run.log_samples("val", {"label": [1, 4], "pred": [7, 4]}, step=5)
    first, lacking, _, again = registry.attachments("r")
    cards, rest = map(text_of, view(registry, sample=1, at=first.id))
    assert "Label 2 Step 5 (1/2) pred 8 wrong" in cards
    assert (
        "step 5 (1/2) 8 wrong step 5 (2/2) 4 right other label"
        " step 7 It has 1 sample. step 9 Not logged at this step."
    ) in rest

    registry.remove_attachment(first)
    address = {"sample": 1, "at": first.id, "versus": "default/r", "beside": again.id}
    assert "are gone, so step 5 is shown" in view(registry, **address)[0]
    cards, rest = map(text_of, view(registry, **address | {"at": lacking.id}))
    assert (
        "label differs between the two, so each has its own row. Label 2 Step 9 pred Not logged"
        in cards
    )
    assert "Label 4 Step 5 pred 4 right" in cards
    assert "loss 0.25 –" in rest


def test_another_run_follows_the_step_and_has_its_own_field_names(registry):
    for project, field, steps in (("a", "pred", [10, 20, 30]), ("b", "output", [5, 15, 25])):
        with registry.start_run("r", project=project) as run:
            for step in steps:
                run.log_samples(HOSTILE, {"y": [0.5], field: [step + 0.5]}, step=step)
    registry.start_run("bare").close()
    cards, _ = view(registry, run="a/r", step=20, versus="b/r")
    assert "a/r, step 20 pred 20.5 20 from the label b/r, step 15 output 15.5" in text_of(cards)
    cards, _ = view(registry, run="a/r", versus="default/bare")
    assert f"bare has no samples named {HOSTILE}. Label y 0.5 Step 30" in text_of(cards)
    assert "Step 25 output" in text_of(view(registry)[0])
    assert "has logged no samples" in view(registry, run="default/bare")[0]
    assert "no samples named test" in view(registry, run="a/r", name="test")[0]


def test_the_slider_moves_the_prediction_and_follows_a_live_run(page, server, shared_registry):
    with shared_registry.start_run("r", project="sliding") as run:
        for step in (1, 2, 2):
            run.log_samples("val", {"label": [2], "pred": [step]}, step=step)
        visit(page, server, "predictions", run="sliding/r")
        card = page.locator(".card.prediction")
        expect(card).to_have_text("Step 2 (2/2) pred2right")
        run.log_samples("val", {"label": [2], "pred": [9]}, step=2)
        expect(card).to_have_text("Step 2 (3/3) pred9wrong")
    page.get_by_role("slider", name="Step").press("Home")
    expect(card).to_have_text("Step 1 pred1wrong")
    assert params(page)["at"] == [shared_registry.attachments(run)[0].id]
    page.locator(".strip .card").nth(1).click()
    expect(card).to_contain_text("Step 2 (1/3)")
    page.go_back()
    expect(card).to_contain_text("Step 1")


def test_each_attachment_of_one_name_downloads_its_own_bytes(
    page, server, shared_registry, tmp_path
):
    name = 'résumé "1".txt'
    with shared_registry.start_run("r", project="downloads") as run:
        for content in ("old", "new"):
            (tmp_path / name).write_text(content)
            run.attach(tmp_path / name)
    visit(page, server, "run", run="downloads/r")
    for place, content in enumerate(("new", "old")):
        with page.expect_download() as download:
            page.locator(".st-key-attachments").get_by_role("button").nth(place).click()
        assert download.value.path().read_text() == content
        assert download.value.suggested_filename == "résumé _1_.txt"


def download_view(context, attachment):
    from tensorkeep_dashboard.components import attachments

    attachments.download(context, attachment)


def test_a_large_attachment_is_fetched_by_the_code_that_is_shown(registry, tmp_path, monkeypatch):
    with registry.start_run("r") as run:
        run.log_samples('val/"a"', {"x": [7]}, step=3)
    large = replace(registry.attachments("r")[0], size=attachments.MAX_DOWNLOAD + 1)
    context = Context(registry, (), read_only=True)
    app = AppTest.from_function(download_view, args=(context, large), default_timeout=60).run()
    monkeypatch.chdir(tmp_path)
    exec(app.code[0].value, {})
    assert tk.Samples('val_"a"-3.h5')[0] == {"x": 7}


def test_after_a_resume_the_latest_samples_are_not_the_abandoned_ones(registry):
    with registry.start_run("r") as run:
        for step in (1, 5, 2):
            run.log_samples("val", {"prediction": [step]}, step=step)
    assert histories(registry.attachments("r"))["val"].at(None).step == 2


def test_scores_for_each_pixel_are_a_mask_whatever_their_name(registry):
    scores = np.full((1, 3, 8, 8), -1.5, "f4")
    scores[0, 0], scores[0, 2, 3, 4] = 0.5, 4
    with registry.start_run("r") as run:
        fields = {"image": np.ones((1, 8, 8), "f4"), "label": np.eye(8, dtype="u1")[None]}
        run.log_samples("val", fields | {"prediction": scores}, step=1)
    assert marked(view(registry)[0], "prediction") == [[[3, 4]]]
