"""Count the shapes of one colour in a drawn picture. The reward is 1 if the reply's last number is right."""

import random

from PIL import Image, ImageDraw

from asyncrl.data.rows import whole_number
from asyncrl.envs.chat import ChatEnv, ChatStep
from asyncrl.envs.graders.numbers import last_number
from asyncrl.images.reading import as_url, read_image
from asyncrl.rendering.renderer import Reply
from asyncrl.types import Row

_COLOURS, _MOST, _CELLS, _CELL_PIXELS = ("red", "green", "blue"), 5, 4, 64


def problem(number: int) -> Row:
    """The counts come in turn, so a policy that does not look is right one time in `_MOST`."""
    chance, count = random.Random(number), 1 + number % _MOST
    colour, *others = chance.sample(_COLOURS, len(_COLOURS))
    fills = [colour] * count + chance.choices(others, k=chance.randint(1, 4))
    draw = ImageDraw.Draw(image := Image.new("RGB", (_CELLS * _CELL_PIXELS,) * 2, "white"))
    for cell, fill in zip(chance.sample(range(_CELLS**2), len(fills)), fills, strict=True):
        x, y = ((each + 0.5) * _CELL_PIXELS + chance.randint(-6, 6) for each in divmod(cell, _CELLS))
        draw.regular_polygon((x, y, chance.randint(18, 25)), chance.choice([3, 4, 40]), fill=fill)
    return {"question": f"How many {colour} shapes are there?", "answer": count, "images": [as_url(read_image(image))]}


class Count(ChatEnv):
    async def respond(self, reply: Reply) -> ChatStep:
        return ChatStep(float(last_number(reply.text) == whole_number(self.problem, "answer")))


KIND = Count
