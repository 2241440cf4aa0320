"""The loss plot that each example ends with."""

from matplotlib.figure import Figure


def plot_losses(models, title, file, x_scale="linear"):
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    for label, model in models.items():
        loss = model.history_["loss"]
        axes.plot(range(1, len(loss) + 1), loss, label=label, marker="." if len(loss) < 50 else "")
    axes.set(title=title, xlabel="iteration", ylabel="loss", xscale=x_scale, yscale="log")
    axes.legend()
    figure.savefig(file, dpi=120)
    print(f"\nThe losses are plotted in {file}.")
