"""A real JupyterLab on the loopback interface, with Chromium looking at it."""

import json
import os
import secrets
import shutil
import subprocess
import sys
import time
from contextlib import contextmanager, suppress

import nbformat

CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
PATIENCE_SECONDS = 180
_OFFLINE = ("--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update")
_SETTINGS = {
    "apputils-extension/notification": {"fetchNews": "false", "checkForUpdates": False},
    "notebook-extension/tracker": {"windowingMode": "none"},
}


class Lab:
    def __init__(self, page, address, folder):
        self.page, self.address, self.folder = page, address, folder

    def open(self, name, *cells):
        """Write a notebook if `cells` are given, and open it with a kernel."""
        if cells:
            notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(cell) for cell in cells])
            notebook.metadata.kernelspec = {"name": "python3", "display_name": "Python 3", "language": "python"}
            nbformat.write(notebook, self.folder / name)
        self.page.goto(f"{self.address}&reset".replace("/?", f"/doc/tree/{name}?"))
        self.page.wait_for_function(
            "window.jupyterapp?.shell.currentWidget?.sessionContext?.session?.kernel?.status === 'idle'"
        )

    def command(self, name, **arguments):
        self.page.evaluate(
            "async ([name, args]) => { await jupyterapp.commands.execute(name, args) }", [name, arguments]
        )

    def run(self, number):
        """Run a cell to its end, and return its output area."""
        self.page.evaluate("n => { jupyterapp.shell.currentWidget.content.activeCellIndex = n }", number)
        self.command("notebook:run-cell")
        return self.page.locator(".jp-Notebook .jp-Cell").nth(number).locator(".jp-OutputArea")


@contextmanager
def jupyter_lab(folder, width=1200, height=1100, scale=1):
    from playwright.sync_api import sync_playwright

    with _server(folder) as address, sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM, args=_OFFLINE)
        page = browser.new_page(viewport={"width": width, "height": height}, device_scale_factor=scale)
        page.set_default_timeout(PATIENCE_SECONDS * 1000)
        try:
            yield Lab(page, address, folder)
        finally:
            browser.close()


@contextmanager
def _server(folder):
    """With settings of its own, so that the developer's are neither read nor changed."""
    private, token = folder / ".jupyter", secrets.token_hex(16)
    places = ("JUPYTER_CONFIG_DIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR", "JUPYTERLAB_SETTINGS_DIR")
    environment = {name: str(private / name) for name in (*places, "JUPYTERLAB_WORKSPACES_DIR", "IPYTHONDIR")}
    for name, values in _SETTINGS.items():
        path = private / "JUPYTERLAB_SETTINGS_DIR" / "@jupyterlab" / f"{name}.jupyterlab-settings"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(values))
    command = [sys.executable, "-m", "jupyterlab", "--no-browser", "--allow-root", "--ip=127.0.0.1", "--port=0"]
    command += [f"--IdentityProvider.token={token}", "--expose-app-in-browser", "--LabApp.extension_manager=readonly"]
    shutil.rmtree(private / "JUPYTER_RUNTIME_DIR", ignore_errors=True)
    with (private / "log").open("w") as log:
        server = subprocess.Popen(command, cwd=folder, env=os.environ | environment, stdout=log, stderr=log)
    try:
        yield f"http://127.0.0.1:{_port(server, private)}/?token={token}"
    finally:
        server.terminate()
        try:
            server.wait(30)
        except subprocess.TimeoutExpired:
            server.kill()


def _port(server, private):
    deadline = time.monotonic() + PATIENCE_SECONDS
    while time.monotonic() < deadline and server.poll() is None:
        with suppress(StopIteration, json.JSONDecodeError):  # The server writes this file once it listens.
            return json.loads(next((private / "JUPYTER_RUNTIME_DIR").glob("jpserver-*.json")).read_text())["port"]
        time.sleep(0.1)
    raise RuntimeError(f"JupyterLab did not start:\n{(private / 'log').read_text()}")
