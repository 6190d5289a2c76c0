"""A published network as `embed` builds it, as a function of its weights."""

from engine import assembly, recipes
from engine.models.kernels import PORTABLE
from engine.models.layers import Mode
from engine.models.pretrained.origin import Stated, read


def load(source, side=0, pooling="auto", stated=None, dtype="float32"):
    stated = stated or Stated()
    settings = {"pooling": pooling, "precision": dtype, **vars(stated)}
    config = recipes.configure(
        "slides", encoder=source, **settings, **{"image_size": side} if side else {}
    )
    scorer = assembly.embedder(config).scorer

    def encode(weights, images, on=PORTABLE):
        wrapped = {kind: {"network": tree} for kind, tree in weights.items()}
        return scorer.model.scores(wrapped, images, 1, Mode(on))

    encode.origin, weights = read(source, stated)
    encode.network, encode.image_size = scorer.model.network, config.image_size
    return encode, weights
