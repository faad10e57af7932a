"""no_arrays.py TURNS: a NumPy program whose busy part touches no array. It prints the CPU seconds of that part."""

import sys

import numpy as np
from measuring import cpu_timed

TURNS = int(sys.argv[1])
np.zeros(1)


class Particle:
    def __init__(self, x):
        self.x, self.v = x, 0.0

    def move(self, dt):
        self.v -= self.x * dt
        self.x += self.v * dt


def fibonacci(n):
    return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)


def work():
    total, counts, particle = 0, {}, Particle(1.0)
    for i in range(TURNS):
        total += i * i % 7
        word = f"w{i % 1000}".upper()
        counts[word] = counts.get(word, 0) + 1
        particle.move(0.01)
    return fibonacci(27), sum(x * 2 for x in range(TURNS)), sorted(counts, key=lambda word: -counts[word])


print(cpu_timed(work)[0])
