from nbsupport.cli import app

app(prog_name="nbsupport")
