@echo off
rem Runs the tests that work on Windows, setting them up on first use. Arguments go to pytest.
setlocal
for %%f in ("%~dp0..") do set "root=%%~ff"
call "%root%\scripts\environment.cmd" "test"
if errorlevel 1 exit /b 1

cd /d "%root%"
"%venv%\Scripts\python.exe" -m pytest -o "testpaths=tests/ipc tests/platforms" --ignore-glob "*/test_mesa.py" --ignore-glob "*_abi.py" %*
exit /b %errorlevel%
