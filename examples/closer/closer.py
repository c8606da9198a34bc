"""A chat of two turns. The second turn shows the model a crop of the middle of the row's image."""

from PIL import ImageOps

from asyncrl import ChatEnv, ChatStep, Reply, open_image


class Closer(ChatEnv):
    has_looked = False

    async def respond(self, reply: Reply) -> ChatStep:
        if self.has_looked:
            return ChatStep(reward=float(self.problem["answer"] in reply.text.lower()))
        self.has_looked = True
        picture = open_image(self.problem["images"][0])
        middle = ImageOps.crop(picture, min(picture.size) // 4)
        parts = [{"type": "image", "image": middle}, {"type": "text", "text": "This is its middle. And now?"}]
        return ChatStep(messages=[{"role": "user", "content": parts}])
