"""Views drawn without a browser."""

import html
import re

from streamlit.testing.v1 import AppTest

from tensorkeep_dashboard.context import Context


def _script(render, context):
    render(context, context.runs())


def draw(view, registry, /, *, read_only=False, **params):
    context = Context(registry, (), read_only)
    app = AppTest.from_function(_script, args=(view.render, context), default_timeout=60)
    app.query_params.update(params)
    assert not app.run().exception
    return app


def text(app):
    """What the page says, with a line for each block and for each row of a table."""
    markup = "\n".join(each.proto.body for each in app.get("html")).replace("<tr>", "\n")
    return html.unescape(re.sub(r"(<[^>]*>| )+", " ", markup))


def button(app, label):
    return next(each for each in app.button if each.label == label)
