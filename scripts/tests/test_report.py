import unittest

from peer_bench.report import Pair, PeerRun, summarise, table
from peer_bench.workload import Cost


class Headline(unittest.TestCase):
    def test_our_median_meets_the_peers_fastest(self) -> None:
        timings = [(9, "a", 60), (12, "b", 33), (10, "a", 50), (40, "reference-order", 110), (11, "b", 44)]
        pairs = [
            Pair(Cost(ours, 5, 6), PeerRun(name, 3, (), Cost(peer, 10 * peer, 6)))
            for ours, name, peer in timings
        ]
        summary = summarise(pairs, {"model": "m", "cases": 1, "threads": 2, "backend": "cpu"})
        self.assertEqual(summary["ours"], {"seconds": 11, "computed_prompt_tokens": 5, "generated_tokens": 6})
        self.assertEqual(
            summary["peer"], {"seconds": 33, "computed_prompt_tokens": 330, "generated_tokens": 6}
        )
        self.assertEqual((summary["ratio"], summary["reference_order"]["ratio"]), (3, 10))
        self.assertIn("at its best (b): 3.00", table(summary))
