"""Every distinct mark of some requests, once, and how far each run of them has been given to the server so far.

A mark hashes all the tokens up to it, so it has one place in the tree. An *edge* is the marks of one request that no
request added before it had. A *path* is named by its last edge and its depth, in marks.
"""

from array import array
from bisect import bisect_left

import numpy as np

NONE = -1


class Tree:
    def __init__(self) -> None:
        self._edges: dict[int, int] = {}  # by their first marks
        self._marks = array("Q")
        self.places = array("q", [0])  # where each edge's marks begin among all, and where the last edge's end
        self.depths = array("q")  # the marks before each edge
        self.parents = array("q")

    def add(self, marks: memoryview) -> int:
        """Return the last edge of their path."""
        edge = NONE
        depth = 0
        while depth < len(marks):
            following = self._edges.get(marks[depth])
            if following is None:
                self._edges[marks[depth]] = len(self.parents)
                self._marks.frombytes(marks[depth:].cast("B"))
                self.places.append(len(self._marks))
                self.depths.append(depth)
                self.parents.append(edge)
                return len(self.parents) - 1
            edge = following
            depth += self._shared(edge, marks[depth:])
        return edge

    def _shared(self, edge: int, marks: memoryview) -> int:
        start = self.places[edge]
        most = min(self.places[edge + 1] - start, len(marks))
        if self._marks[start + most - 1] == marks[most - 1]:
            return most
        return bisect_left(range(most), True, key=lambda at: self._marks[start + at] != marks[at])

    def close(self) -> None:
        """Nothing more is added, so only its shape is needed."""
        self._edges = {}
        self._marks = array("Q")


class Cache:
    """What a server with no limit on its memory holds of a tree, as time goes on."""

    def __init__(self, tree: Tree) -> None:
        self._tree = tree
        self._held = array("q", tree.depths)  # how deep each edge has been given
        self._givers = np.empty(tree.places[-1], np.int32)  # of each mark, the first request to give it

    def find(self, edge: int, depth: int) -> tuple[int, int]:
        """Return how many of a path's marks it holds, and who gave the last of them."""
        tree = self._tree
        while edge != NONE:
            above = tree.depths[edge]
            depth = min(depth, self._held[edge])
            if depth > above:
                return depth, self._givers[tree.places[edge] + depth - above - 1]
            edge = tree.parents[edge]
        return 0, NONE

    def give(self, edge: int, depth: int, giver: int) -> None:
        tree = self._tree
        while edge != NONE:
            above = tree.depths[edge]
            held = self._held[edge]
            if depth > held:
                start = tree.places[edge] - above
                self._givers[start + held : start + depth] = giver
                self._held[edge] = depth
            if min(held, depth) > above:  # and so it holds all that is above
                return
            depth = min(depth, above)
            edge = tree.parents[edge]
