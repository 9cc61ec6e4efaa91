"""tf.data datasets."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from lmcore.base.errors import needs_extra
from lmcore.dataset.mixture import Epochs, Mixture

try:
    import tensorflow as tf
except ImportError as error:
    raise ImportError(needs_extra("tf.data", "tf")) from error


def text_dataset(documents: Callable[[], Iterator[str]], count: int) -> Any:
    dataset = tf.data.Dataset.from_generator(documents, output_signature=tf.TensorSpec((), tf.string))
    return dataset.apply(tf.data.experimental.assert_cardinality(count))


def window_dataset(mixture: Mixture, epochs: Epochs, seq_length: int) -> Any:
    def pairs() -> Iterator[tuple[np.ndarray, np.ndarray]]:
        for first, count in epochs.batches():
            ids = mixture.take(first, count).ids.astype(np.int32)
            yield ids[:, :-1], ids[:, 1:]

    shape = tf.TensorSpec((None, seq_length), tf.int32)
    dataset = tf.data.Dataset.from_generator(pairs, output_signature=(shape, shape))
    # Keras needs the length to know where an epoch ends.
    return dataset.apply(tf.data.experimental.assert_cardinality(len(epochs))).prefetch(2)
