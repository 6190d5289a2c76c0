"""Keras on TensorFlow, written as notebooks write it: ImageDataGenerator and fit."""

import time
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import tensorflow as tf

from engine.benchmark.job import RATE, Job, Result, serve, step_rate
from engine.models import blueprints as plan

keras = tf.keras


def _layer(layer: plan.Layer) -> Any:
    match layer:
        case plan.Conv(filters, size, stride, padding):
            return keras.layers.Conv2D(filters, size, stride, padding.lower(), activation="relu")
        case plan.Dense(units, activation):
            return keras.layers.Dense(units, activation)
        case plan.Dropout(rate):
            return keras.layers.Dropout(rate)
        case plan.Pool():
            return keras.layers.MaxPooling2D()
        case plan.Norm():
            return keras.layers.BatchNormalization()
    return keras.layers.Flatten()


def build(model: str, shape: tuple[int, ...], outputs: int = 1) -> Any:
    head = plan.Dense(outputs, "sigmoid" if outputs == 1 else "softmax")
    return keras.Sequential([keras.Input(shape), *map(_layer, (*plan.BLUEPRINTS[model], head))])


def _compiled(job: Job) -> Any:
    keras.utils.set_random_seed(0)
    model = build(job.model, job.shape)
    model.compile(job.optimizer, "binary_crossentropy")
    return model


def _generator(job: Job, split: str) -> Any:
    rows = pd.read_csv(job.manifest, dtype=str)
    augmentation = (split == "train" and job.augmentation) or {}
    images = keras.preprocessing.image.ImageDataGenerator(rescale=1 / 255, **augmentation)
    return images.flow_from_dataframe(
        rows[rows["split"] == split],
        x_col="path",
        y_col="label",
        target_size=(job.image_size, job.image_size),
        color_mode="rgb" if job.channels == 3 else "grayscale",
        class_mode=None if split == "test" else "binary",
        batch_size=job.batch_size,
        shuffle=split == "train",
        validate_filenames=False,
    )


def step(job: Job) -> Result:
    model = _compiled(job)
    images = tf.random.uniform((job.batch_size, *model.input_shape[1:]))
    labels = tf.round(tf.random.uniform((job.batch_size, 1)))
    repeated = tf.data.Dataset.from_tensors((images, labels)).repeat()
    return step_rate(lambda n: model.fit(repeated, steps_per_epoch=n, verbose=0), job.batch_size)


def train(job: Job) -> Result:
    from sklearn.metrics import roc_auc_score

    model, training, validation = _compiled(job), _generator(job, "train"), _generator(job, "valid")
    starts, ends = [], []
    callbacks = [
        keras.callbacks.LambdaCallback(
            on_epoch_begin=lambda *_: starts.append(time.perf_counter()),
            on_test_begin=lambda *_: ends.append(time.perf_counter()),
        )
    ]
    if job.patience:
        stopping = keras.callbacks.EarlyStopping(patience=job.patience, restore_best_weights=True)
        callbacks.append(stopping)
    model.fit(
        training, validation_data=validation, epochs=job.epochs, callbacks=callbacks, verbose=0
    )
    return {
        RATE: training.samples / (ends[-1] - starts[-1]),
        "epochs": len(starts),
        "auc": roc_auc_score(validation.classes, model.predict(validation, verbose=0)),
    }


def load(job: Job) -> Result:
    """The generator alone, on one core, over at most 20,000 images."""
    start = time.perf_counter()
    batches = _generator(job, "train")
    listed = time.perf_counter()
    images = sum(len(batches[i][0]) for i in range(min(len(batches), 20_000 // job.batch_size)))
    per_image = (listed - start) / batches.samples + (time.perf_counter() - listed) / images
    return {RATE: 1 / per_image}


def predict(job: Job) -> Result:
    """From a saved model to a CSV. The first call, which is not timed, saves the model."""
    saved = Path(job.manifest).with_name(f"{job.model}.keras")
    if not saved.exists():
        _compiled(job).save(saved)
    images = _generator(job, "test")
    scores = keras.models.load_model(saved, compile=False).predict(images, verbose=0)
    pd.DataFrame({"id": images.filenames, "label": scores[:, 0]}).to_csv(saved.with_suffix(".csv"))
    return {}


def ablation(job: Job) -> Result:
    """One model for each number of leading features dropped. The manifest is the table."""
    rows = pd.read_csv(job.manifest)
    training = (rows.pop("split") == "train").to_numpy()
    labels = rows.pop("label").to_numpy()
    features = rows.to_numpy(np.float32)
    features = (features - features[training].mean(0)) / features[training].std(0)
    accuracies = []
    for dropped in range(features.shape[1]):
        kept = features[:, dropped:]
        model = build(job.model, kept.shape[1:], outputs=2)
        model.compile(job.optimizer, "sparse_categorical_crossentropy")
        model.fit(kept[training], labels[training], job.batch_size, job.epochs, verbose=0)
        predicted = np.argmax(model(kept[~training]), axis=1)
        accuracies.append(np.mean(predicted == labels[~training]))
    return {"accuracy": float(np.mean(accuracies))}


if __name__ == "__main__":
    serve(step=step, train=train, load=load, predict=predict, ablation=ablation)
