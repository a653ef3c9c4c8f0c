"""Trains a grid of jobs, each in a process of its own, and compares their scores. Nothing here imports torch.

grid     turns `key=a,b` into checked jobs, and names their run folders
runner   trains one job, and leaves its output and the cause of a failure in its folder
results  reads the folders, averages the repeats, and selects on validation
tables   the results as text, CSV and LaTeX
"""
