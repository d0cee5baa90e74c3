"""Seeded damage for fuzz tests. $TENSORKEEP_FUZZ multiplies the number of rounds."""

import os
import random

_EDGES = (b"\0", b"\xff", b"\xff\xff\xff\x7f", b"\xff" * 8, b"\0" * 8, b"-1", b"9" * 20, b"null")


def mutations(data, rounds):
    chance = random.Random(0)
    for _ in range(rounds * int(os.environ.get("TENSORKEEP_FUZZ", "1"))):
        damaged = bytearray(data)
        for _ in range(chance.choice((1, 1, 1, 2, 4))):
            at, other = chance.randrange(len(damaged) or 1), chance.randrange(len(data))
            span, edge = chance.randint(1, 24), chance.choice(_EDGES)
            match chance.randrange(12):
                case 0:
                    del damaged[at:]
                case 1:
                    del damaged[at : at + span]
                case 2:
                    damaged[at:at] = data[other : other + span]
                case 3 | 4:
                    damaged[at : at + len(edge)] = edge
                case 5 | 6 | 7:
                    damaged[at : at + 1] = data[other : other + 1]
                case _:
                    damaged[at : at + 1] = [
                        b ^ 1 << chance.randrange(8) for b in damaged[at : at + 1]
                    ]
        yield bytes(damaged)
