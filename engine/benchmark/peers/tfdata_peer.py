"""A plain, tuned tf.data pipeline over TFRecord shards of JPEG files."""

import time

import tensorflow as tf

from engine.benchmark.job import RATE, Job, Result, serve


def load(job: Job) -> Result:
    """The manifest is a folder of shards."""

    def decode(record: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        wanted = {"image": tf.string, "label": tf.int64}
        fields = tf.io.parse_single_example(
            record, {k: tf.io.FixedLenFeature([], v) for k, v in wanted.items()}
        )
        return tf.io.decode_jpeg(fields["image"], channels=job.channels), fields["label"]

    pipeline = (
        tf.data.Dataset.list_files(f"{job.manifest}/*.tfrecord*")
        .interleave(tf.data.TFRecordDataset, num_parallel_calls=tf.data.AUTOTUNE)
        .shuffle(4096)
        .map(decode, tf.data.AUTOTUNE, deterministic=False)
        .batch(job.batch_size)
        .prefetch(tf.data.AUTOTUNE)
    )
    for _ in range(job.epochs):
        start = time.perf_counter()
        images = sum(len(labels) for _, labels in pipeline.as_numpy_iterator())
    return {RATE: images / (time.perf_counter() - start)}


if __name__ == "__main__":
    serve(load=load)
