@echo off
rem Called by start.cmd and test.cmd with the extras in quotes. Makes .venv, or CLPOOL_VENV, ready and sets venv.
set "venv=%root%\.venv"
if defined CLPOOL_VENV set "venv=%CLPOOL_VENV%"
set "venv_python=%venv%\Scripts\python.exe"
rem A copy of the pyproject.toml that was installed: an interrupted or outdated install is done again.
set "installed=%venv%\installed-%~1.toml"
if not exist "%installed%" goto prepare
"%venv_python%" -c "import filecmp, sys; sys.exit(not filecmp.cmp(*sys.argv[1:], False))" "%root%\pyproject.toml" "%installed%"
if not errorlevel 1 exit /b 0

:prepare
if exist "%venv%\Scripts\pip.exe" goto install
if defined PYTHON goto check
rem The installer from python.org puts only the launcher, py, on the PATH.
set "PYTHON=python"
py -c "pass" >nul 2>&1
if not errorlevel 1 set "PYTHON=py"

:check
"%PYTHON%" -c "import sys; sys.exit(sys.version_info < (3, 11))"
if errorlevel 1 goto no_python
echo Making the environment "%venv%" 1>&2
"%PYTHON%" -m venv "%venv%" 1>&2
if errorlevel 1 exit /b 1

:install
call :install_extras "%~1"
if errorlevel 1 exit /b 1
"%venv_python%" -m clpool devices >nul 2>&1
if not errorlevel 1 goto ready
echo No OpenCL runtime works here, so adding Intel's for the CPU (x86-64 only, proprietary) 1>&2
call :install_extras "%~1,cpu"
if errorlevel 1 exit /b 1

:ready
copy /y "%root%\pyproject.toml" "%installed%" >nul
exit /b 0

:install_extras
echo Installing clpool[%~1] 1>&2
"%venv_python%" -m pip install --quiet --disable-pip-version-check --editable "%root%[%~1]" 1>&2
exit /b %errorlevel%

:no_python
echo clpool needs Python 3.11 or later. Set PYTHON to one, if "%PYTHON%" is not. 1>&2
exit /b 1
