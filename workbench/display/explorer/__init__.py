"""The explorer: state in plain Python (`solution`, `explorer`), and a thin view of it (`view`, `scene`, board.js)."""
