"""One self-contained HTML page about one run or several. Nothing here imports torch.

results   reads run folders, and groups those that differ only in seed or split
quality   how the scores compare with the baseline's, and the tables of classes
findings  the bottleneck in a sentence, and the planner's figures beside the measured ones
charts    curves, scatter plots and histograms as SVG
page      fills in page.html and quality.html
"""
