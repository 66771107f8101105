"""The explorer: state in plain Python (`plan`, `explorer`), and a thin view of it (`view`, `scene`, board.js)."""
