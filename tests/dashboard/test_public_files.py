import shutil

import h5py
import numpy as np
from streamlit.testing.v1 import AppTest

import tensorkeep as tk
from tensorkeep_dashboard.context import Context
from tests.support import sample


def samples_view(context):
    from tensorkeep_dashboard.views.samples.page import render

    render(context)


def opened(registry, folder):
    """A function that draws the Samples view for some URL parameters, and returns its text."""
    context = Context(registry, (folder.resolve(),), read_only=False)
    app = AppTest.from_function(samples_view, args=(context,), default_timeout=60)

    def drawn(name, **params):
        app.query_params = {"file": f"data0/{name}", **params}
        app.run()
        assert not app.exception
        text = " ".join([e.proto.body for e in app.get("html")] + [e.value for e in app.code])
        assert "could not be drawn" not in text
        return text

    return drawn


def leaves(file, path="/"):
    for node in file.children(path):
        yield from leaves(file, node.path) if node.kind == "group" else [node]


def test_each_form_of_dataset_in_every_public_file_shows_or_says_why_not(registry):
    drawn = opened(registry, sample("h5"))
    for path in sample("h5").iterdir():
        for view in ("sample", "gallery"):
            drawn(path.name, view=view)
        with tk.Inspector(path) as file:
            # One of each form: a model's file repeats the same few a hundred times over.
            forms = {(n.shape, n.dtype, n.filters, n.problem): n for n in leaves(file)}
        for node in forms.values():
            text = drawn(path.name, view="tree", path=node.path)
            assert 'role="alert"' not in text
            if node.problem:
                assert "callout warn" in text
            elif node.kind == "dataset":
                assert ("<dt>mean</dt>" if node.numeric else "<tbody><tr>") in text


def test_unusual_datasets_show_their_values(registry, tmp_path):
    with h5py.File(tmp_path / "f.h5", "w") as file:
        file.create_dataset("enum", data=[1, 0], dtype=h5py.enum_dtype({"cat": 0, "dog": 1}))
        file.update(text="héllo", scalar=2.5, null=h5py.Empty("f4"), empty=np.zeros((0, 3)))
        file["table"] = np.array([[(7, b"ab")] * 2] * 2, [("n", ">i2"), ("s", "S2")])
        file["void"] = np.full((6, 6), np.nan)
        file["matrices"] = np.arange(24).reshape(1, 2, 3, 4, 1)
    shutil.copy(sample("h5/5_vds.h5"), tmp_path)
    drawn = opened(registry, tmp_path)
    for name, shown in {
        "enum": "dog (1)",
        "text": "héllo",
        "scalar": "2.5",
        "null": "A null dataset",
        "empty": "It holds no values",
        "table": ">ab</td>",
        "void": "<dt>NaN</dt><dd>36</dd>",
        "matrices": "<dt>max</dt><dd>23</dd>",
    }.items():
        assert shown in drawn("f.h5", view="tree", path=name)
        for kind in ("line", "table"):
            assert 'role="alert"' not in drawn("f.h5", view="tree", path=name, **{"as": kind})
    assert "sources are missing" in drawn("5_vds.h5", view="tree", path="vds_dset")
