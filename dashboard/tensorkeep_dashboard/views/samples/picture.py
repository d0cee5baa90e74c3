"""The thumbnail that the Evaluation tab draws."""

from tensorkeep_dashboard.components import pictures
from tensorkeep_dashboard.components.markup import Html
from tensorkeep_dashboard.components.pictures import Field, Look


def draw(image: Field, _: object, look: Look, *, height: int, thumbnail: bool) -> Html:
    return pictures.draw(image, look, height=height, thumbnail=thumbnail).html
