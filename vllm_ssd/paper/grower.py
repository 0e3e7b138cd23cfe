"""The drafter's trees under the paper's fan-outs, or under the ratio test."""

import numpy as np

from vllm_ssd.config.options import Options
from vllm_ssd.paper.fan_out import Shares
from vllm_ssd.tree.chances import Evidence
from vllm_ssd.tree.forest import NONE
from vllm_ssd.tree.grower import Grower, Limits
from vllm_ssd.tree.priorities import Aim


class PaperGrower(Grower):
    def __init__(self, limits: Limits, options: Options) -> None:
        self._options, self._is_capped = options, options.fan_out != "best_first"
        limits = limits._replace(floor=0.0) if self._is_capped else limits
        super().__init__(limits, options.uses_matches)
        self._shares = Shares(uniform=options.fan_out == "uniform")
        # For each node of a served chain, how many outcomes under it are read.
        self._caps = np.zeros(self._served.shape, dtype=np.int64)

    def aim(self, tree: int, aim: Aim) -> None:
        super().aim(tree, aim)
        if self._is_capped and (served := len(aim.served) // 8):
            self._caps[tree, :served] = self._shares.split(
                self.limits.budget, served - 1
            )

    def commit(self, texts: dict[int, list[int]]) -> dict[int, list[int]]:
        forest = self.forest
        for tree, text in texts.items() if self._is_capped else ():
            new = text[forest.root_position(tree) + 1 :]
            nodes, accepted = forest.walk(tree, new), len(new) - 1
            drafted = int(np.count_nonzero(self._served[tree])) - 1
            if accepted < len(nodes) and accepted <= drafted:
                listed = forest.children["token"][nodes[accepted], accepted < drafted :]
                guesses = listed[: self._caps[tree, accepted]].tolist()
                self._shares.observe(drafted, accepted, guesses, new[-1])
        return super().commit(texts)

    def fan_outs(self, nodes: np.ndarray) -> np.ndarray | int:
        """Saguaro's F for each node, by its place in the draft that would hold it."""
        if self._options.saguaro_c == 1:
            return 0
        width = self.limits.width
        split = np.array(self._shares.split(self.limits.budget, width))
        below_outcome = self.forest.depth[nodes] - self._served_ancestors(nodes)
        return split[below_outcome.clip(0, width)]

    def _reorder(self, tokens: np.ndarray, chances: np.ndarray, seen: Evidence) -> None:
        if self._options.verify != "ratio":  # The ratio test needs the drawn token.
            super()._reorder(tokens, chances, seen)

    def _prioritize(self, nodes: np.ndarray) -> None:
        super()._prioritize(nodes)
        if self._is_capped:
            depths = self.forest.depth[nodes]
            served = nodes[(depths >= 0) & (self._served_ancestors(nodes) > depths)]
            trees, depths = self.forest.tree[served], self.forest.depth[served]
            # A served child is read besides the outcomes.
            has_child = depths + 1 < np.count_nonzero(self._served[trees], axis=1)
            caps = self._caps[trees, depths] + has_child
            self.priorities[served] *= np.arange(self.limits.children) < caps[:, None]

    def _served_ancestors(self, nodes: np.ndarray) -> np.ndarray:
        """How many nodes are being verified, on the path from the root to each."""
        paths, served = self.forest.paths(nodes), self._served[self.forest.tree[nodes]]
        keys = self.forest.nodes["key"][paths]
        is_served = (keys[:, :, None] == served[:, None]).any(axis=2) & (paths != NONE)
        return is_served.cumprod(axis=1).sum(axis=1)
