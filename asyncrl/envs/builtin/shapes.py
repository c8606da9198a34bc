"""Count the shapes of one colour in a generated picture. The reward is 1 if the reply's last number is right."""

import random

from PIL import Image, ImageDraw

from asyncrl.data.rows import whole_number
from asyncrl.envs.chat import ChatEnv, ChatStep
from asyncrl.envs.graders.numbers import last_number
from asyncrl.images.reading import as_url, read_image
from asyncrl.rendering.renderer import Reply
from asyncrl.types import Row

_COLOURS = ("red", "green", "blue")
_SIDE_COUNTS = (3, 4, 40)  # A triangle, a square and a circle.
_MAX_COUNT = 5
_GRID_CELLS = 4  # Along each side.
_CELL_PIXELS = 64
_JITTER_PIXELS = 6


def problem(number: int) -> Row:
    """Returns a picture and its question. The answers cycle, so a policy that does not look is right 1 time in 5."""
    rng = random.Random(number)
    count = 1 + number % _MAX_COUNT
    colour, *other_colours = rng.sample(_COLOURS, len(_COLOURS))
    distractor_count = rng.randint(1, 4)
    fills = [colour] * count + rng.choices(other_colours, k=distractor_count)
    image = read_image(_draw_shapes(fills, rng))
    return {"question": f"How many {colour} shapes are there?", "answer": count, "images": [as_url(image)]}


def _draw_shapes(fills: list[str], rng: random.Random) -> Image.Image:
    """Draws one shape for each fill colour, each in a different cell of a grid."""
    side = _GRID_CELLS * _CELL_PIXELS
    image = Image.new("RGB", (side, side), "white")
    draw = ImageDraw.Draw(image)
    cells = rng.sample(range(_GRID_CELLS**2), len(fills))
    for cell, fill in zip(cells, fills, strict=True):
        column, row = divmod(cell, _GRID_CELLS)
        x = (column + 0.5) * _CELL_PIXELS + rng.randint(-_JITTER_PIXELS, _JITTER_PIXELS)
        y = (row + 0.5) * _CELL_PIXELS + rng.randint(-_JITTER_PIXELS, _JITTER_PIXELS)
        radius = rng.randint(18, 25)
        draw.regular_polygon((x, y, radius), rng.choice(_SIDE_COUNTS), fill=fill)
    return image


class CountingEnv(ChatEnv):
    """One attempt at one picture."""

    async def respond(self, reply: Reply) -> ChatStep:
        is_correct = last_number(reply.text) == whole_number(self.problem, "answer")
        return ChatStep(1.0 if is_correct else 0.0)


KIND = CountingEnv
