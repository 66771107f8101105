"""The explorer: state in plain Python (`solution`, `state`), its methods, and a thin view (`view`, board.js)."""
