"""A reserving join takes both chopsticks or neither, so nobody sits holding one."""

from pytbbobs import flow

SEATS, MEALS = 5, 100
eaten = [0] * SEATS


def eat(held: tuple[int, str, str], ports) -> None:
    seat, left, right = held
    eaten[seat] += 1
    ports[1].try_put(left)
    ports[2].try_put(right)
    if eaten[seat] < MEALS:
        ports[0].try_put(seat)


with flow.Graph() as g:
    chopsticks = [flow.QueueNode(g) for _ in range(SEATS)]
    for seat in range(SEATS):
        hunger, join = flow.QueueNode(g), flow.JoinNode(g, 3, "reserving")
        philosopher = join >> flow.MultifunctionNode(g, flow.serial, eat, outputs=3)
        needs = (hunger, chopsticks[seat], chopsticks[(seat + 1) % SEATS])
        for need, taken, returned in zip(needs, join.inputs, philosopher.outputs, strict=True):
            returned >> need >> taken
        hunger.try_put(seat)
        chopsticks[seat].try_put(f"chopstick {seat}")
print("meals:", eaten)
