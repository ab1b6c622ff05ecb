"""Three plots of a click model on a simulated log, side by side. Needs the `plot` extra.

python examples/plot_click_model.py docs/images/click-model.png
"""

import sys

from matplotlib.figure import Figure

import quickwood as qw
from quickwood.simulation import simulate

simulation = simulate(200_000)
train_log, test_log = simulation.log[:160_000], simulation.log[160_000:]
model = qw.ClickModel(
    "click", time="timestamp", user="user_id", item="item_id", position="position"
)
model.fit(train_log, users=simulation.users, items=simulation.items)

figure = Figure((11, 3.3), layout="constrained")
left, middle, right = figure.subplots(1, 3)
qw.plot_importance(model, test_log, ax=left)
qw.plot_partial_dependence(model, test_log, "position", ax=middle)
qw.plot_calibration(model, test_log, ax=right)
figure.savefig(sys.argv[1], dpi=110)
