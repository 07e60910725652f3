"""This program times FAISS's exact index for `ranking.py`, which talks to it through pipes."""

import pickle
import sys
import time

import faiss


def main() -> None:
    z = pickle.load(sys.stdin.buffer)
    index = faiss.IndexFlatIP(z.shape[1])
    index.add(z)
    while sys.stdin.buffer.peek(1):
        sources, k, threads, seconds = pickle.load(sys.stdin.buffer)
        faiss.omp_set_num_threads(threads)
        started, calls = time.perf_counter(), 0
        while time.perf_counter() - started < seconds:
            scores, _ = index.search(z[sources], k)
            calls += 1
        rate = calls * len(sources) / (time.perf_counter() - started)
        pickle.dump((rate, scores), sys.stdout.buffer)
        sys.stdout.buffer.flush()


main()
