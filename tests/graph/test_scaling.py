"""Scaling by kind of column."""

import numpy as np
import torch
from table_files import scaled
from torch_geometric.data import Data

from magna_scale import GraphDataModule


def test_keep_zeros_leaves_flags_alone_divides_sparse_columns_and_standardises_the_rest():
    rows = torch.arange(100.0)
    columns = [rows == 7, rows > 10, torch.where(rows < 10, -50, 0), rows * 0, 3 * rows + 5]
    data = Data(torch.stack(columns, 1).float(), torch.tensor([[0], [1]]), y=rows.long() % 2)
    module = GraphDataModule.from_data(data, standardize=True, keep_zeros=True)
    x = scaled(module).x
    torch.testing.assert_close(x[:, :4], data.x[:, :4] / torch.tensor([1, 1, 50, 1]))
    dense = x[:, 4].numpy()[module.graph.split("train")]
    np.testing.assert_allclose([dense.mean(), dense.std()], [0, 1], atol=0.01)
