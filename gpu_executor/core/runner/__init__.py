"""Runs the steps that the scheduler plans.

step.py      is the contract with the scheduler
runner.py    copies a step to the device, runs the model, and samples
inputs.py    packs a step on the host, and makes the model's batch of it on the device
graphs.py    pads steps to the shapes that have CUDA graphs, and captures and replays those
startup.py   plans the memory (memory.py), loads the model, and returns a `Runtime`
"""
