"""Find each query's nearest point with cdist, for any number of queries."""

import numpy as np
import torch
from torch.export import Dim

import torchkiln


class Nearest(torch.nn.Module):
    def __init__(self, points: torch.Tensor) -> None:
        super().__init__()
        self.points = torch.nn.Buffer(points)

    def forward(self, queries: torch.Tensor) -> dict[str, torch.Tensor]:
        distance, index = torch.cdist(queries, self.points, p=1).min(dim=1)
        return {"index": index, "distance": distance}


def main() -> None:
    random = np.random.default_rng(0)
    points = random.standard_normal((10_000, 64), np.float32)
    model = Nearest(torch.from_numpy(points))
    search = torchkiln.compile(model, (torch.randn(8, 64),), dynamic_shapes=({0: Dim("queries")},))
    for count in (1, 500):
        chosen = random.choice(len(points), count)
        found = search(points[chosen] + 0.1 * random.standard_normal((count, 64)))
        print(f"{np.sum(found['index'] == chosen)} of {count} noisy points traced to their origin")


if __name__ == "__main__":
    main()
