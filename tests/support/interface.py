"""The public names."""

import workbench as wb


def public_names():
    from workbench.display.explorer.explorer import Explorer

    owners = {"wb": wb, "plots": wb.plots}
    public = {f"{key}.{name}": getattr(owner, name) for key, owner in owners.items() for name in owner.__all__}
    members = {
        wb.Recipe: "load save export size to_frame",
        wb.Sensitivity: "load save to_frame audit with_metric explain",
        wb.CustomScheme: "from_levels",
        wb.Report: "load save to_frame",
        wb.Comparison: "load save to_frame difference",
        wb.Family: "load to_frame",
        Explorer: "set_budget set_menu pin unpin why colour_by overlay undo reset restore refine stop measure "
        "save export quantize",
    }
    return public | {f"{c.__name__}.{name}": getattr(c, name) for c, names in members.items() for name in names.split()}
