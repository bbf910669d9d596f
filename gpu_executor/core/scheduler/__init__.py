"""Decides what each step computes. It is plain Python, and reaches the device only through `runner/step.py`.

loop.py          takes the front's commands, launches a step, and collects the one before
scheduler.py     spends a step's token budget, preempts, and applies the step's result
queue.py         orders the waiting requests fairly among tenants
slot_manager.py  decides which adapters are on the device; slot_pool.py places them
kv_manager.py    gives requests their KV pages and states, and finds cached prefixes; state_group.py saves states

A slot is an adapter's place on the device, and never a place in the KV cache. A row is a running request's index in
the device's per-request arrays, of which there are `max_batch`. A round is one pass over the waiting requests, which
claims slots and admits those that fit.
"""
