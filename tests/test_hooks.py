import numpy as np
import pandas as pd
import pytest

import engine
from engine.errors import UserError
from engine.targets import Findings
from engine.training.hooks import Hooks

OWN = """
import jax, optax
from engine.data.sources import find_rows as find

RECIPES = {"default": {"model": "mlp", "optimizer": "adam", "learning_rate": 0.03, "epochs": 10}}

def example_loss(logits, wanted):
    return optax.softmax_cross_entropy(logits, wanted[::-1])

def augment_example(key, x):
    return x.at[0].multiply(-1) + 0.1 * jax.random.normal(key, x.shape)
"""


def test_both_hooks_act_and_the_run_predicts_without_its_file(tmp_path):
    """The label is u + v > 0. With the label turned round, and u too, the model learns u - v."""
    file, data = tmp_path / "mine.py", tmp_path / "t.csv"
    rows = pd.DataFrame(np.random.default_rng(0).normal(size=(200, 2)), columns=["u", "v"])
    rows.assign(label=rows["u"] + rows["v"] > 0).to_csv(data, index=False)
    file.write_text(OWN.replace("x.at[0]", "y"))
    config = engine.configure(str(file), data=data, workdir=tmp_path / "run", report=False)
    with pytest.raises(UserError, match="augment_example failed: NameError"):
        engine.train(config)
    file.write_text(OWN)
    engine.train(config)
    file.write_text(OWN.replace("[::-1]", ""))
    with pytest.raises(UserError, match="began with another example_loss"):
        engine.train(config)
    file.unlink()
    predicted = engine.load(config.workdir).predict([[2, 0], [0, 2]])
    assert predicted["prediction"].tolist() == ["1", "0"]


def test_a_users_loss_is_masked_and_its_shape_checked():
    targets, logits, labels = Findings(("a", "b")), np.float32([[3, 5]]), np.int32([[1, -1]])
    assert targets.loss(logits, labels, 0, Hooks(lambda x, y: (x - y) ** 2).loss) == 2
    with pytest.raises(UserError, match=r"example_loss must return the shape \[2\], not \[\]"):
        targets.loss(logits, labels, 0, Hooks(lambda x, y: x.sum()).loss)
    with pytest.raises(UserError, match="example_loss failed: TypeError"):
        targets.loss(logits, labels, 0, Hooks(lambda x: x).loss)
