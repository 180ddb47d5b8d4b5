"""Reads that span a long store's shards, against indexing the whole table."""

import pytest
import torch

from centroid_affinity.features.store import Shards


@pytest.mark.parametrize(
    "index", [[], [0, 0, 999, 1000, 1000, 4499], [4499, 3, 1000, 3], list(range(900, 4200))]
)
def test_a_read_in_any_order_gives_the_tables_rows(index):
    table = torch.arange(4500 * 1024.0).view(4500, 1024)
    shards, index = Shards(list(table.split(1000)), None), torch.tensor(index, dtype=torch.long)
    assert len(shards.parts) == 5 and torch.equal(shards(index), table[index])
