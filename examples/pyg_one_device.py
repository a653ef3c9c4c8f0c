"""Node classification on a generated graph of four communities."""

import torch
from torch import Tensor
from torch.nn import functional as F
from torch_geometric.nn import BatchNorm, GATConv, TransformerConv
from torch_geometric.utils import stochastic_blockmodel_graph


class Net(torch.nn.Module):
    def __init__(self, in_channels: int, out_channels: int, dropout: float = 0.0) -> None:
        super().__init__()
        self.conv1 = TransformerConv(in_channels, 8, heads=4)
        self.norm = BatchNorm(32)
        self.conv2 = GATConv(32, out_channels)
        self.dropout = dropout

    def forward(self, x: Tensor, edge_index: Tensor) -> Tensor:
        x = F.elu(self.norm(self.conv1(x, edge_index)))
        return self.conv2(F.dropout(x, self.dropout, self.training), edge_index)


if __name__ == "__main__":
    torch.manual_seed(0)
    edge_index = stochastic_blockmodel_graph([250] * 4, 0.004 + 0.03 * torch.eye(4))
    y = torch.arange(1000) // 250
    x, train = torch.randn(1000, 16) + F.one_hot(y, 16), torch.rand(1000) < 0.3

    model = Net(16, 4)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    for epoch in range(1, 21):
        optimizer.zero_grad()
        loss = F.cross_entropy(model(x, edge_index)[train], y[train])
        loss.backward()
        optimizer.step()
        print(f"epoch {epoch} loss {loss.item():.6f}")
